"""Which split a file belongs to, by its name and its folders' names.

Names count if they divide most of a corpus into train and held-out text, as Tales-train.txt and
Tales-test.txt do. Otherwise they are titles, but for a split's exact name at the top.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.data import SPLITS
from ..text.files import TextFile, stem_and_suffix, unpacked_name

UNSPLIT = "all"  # The part that a corpus has when it has no splits of its own.

_WORDS = {
    "train": "train training trn",
    "valid": "valid validation val dev devel eval evaluation heldout holdout",
    "test": "test testing tst",
}
_SPLIT_OF = {w + end: s for s in SPLITS for w in _WORDS[s].split() for end in ("", "set", "data")}
_A_PAGE = 4096  # Bytes.
_CODE = re.compile(r"\.(py|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|go|rs|java|kt|rb|php|sh|lua|jl|r)")
_PAGE = re.compile(r"\.(md|mdx|rst|html?|json|ya?ml|toml|ini|cfg)")


class _Mark(NamedTuple):
    """`rest` is what else the name says, by which the splits of one text know each other."""

    split: str
    is_exact: bool
    depth: int
    rest: tuple[str, ...]


def split_of_each(files: Sequence[TextFile]) -> dict[str, str]:
    """By the names of those that are named for one. Empty unless something is held out."""
    marks = {file.name: mark for file in files if (mark := _mark(file))}
    trained = {mark.rest for mark in marks.values() if mark.split == "train"}
    held_out = {mark.rest for mark in marks.values() if mark.split != "train"}
    if not held_out or len(files) < 2:
        return {}
    all_are_named = bool(trained) and len(marks) == len(files)
    twins = {  # Tales.txt beside Tales-test.txt
        file.name: words
        for file in files
        if file.name not in marks and (words := _words(_parts(file)[-1])) and words in held_out
    }
    trained.update(twins.values())
    splits = {
        name: split
        for name, (split, is_exact, _, rest) in marks.items()
        if is_exact or all_are_named or rest in (held_out if split == "train" else trained)
    }

    def are_most(chosen: Iterable[TextFile]) -> bool:
        return 2 * sum(file.size for file in chosen) > total

    has_train, total = "train" in splits.values(), sum(file.size for file in files)
    # A program's requirements-dev.txt and test/ are not held out of it.
    if not has_train and are_most(file for file in files if _CODE.fullmatch(file.suffix)):
        return {}
    if not (
        (has_train or twins) and are_most(f for f in files if f.name in splits or f.name in twins)
    ):
        top = len(Path(os.path.commonpath([f"./{file.name.lstrip('/')}" for file in files])).parts)
        named = {name: m.split for name, m in marks.items() if m.is_exact and m.depth <= top}
        sizes = {s: sum(f.size for f in files if named.get(f.name) == s) for s in SPLITS}
        least = 0 if sizes["train"] else min(_A_PAGE, total / 100)  # Less is a title, or a scrap.
        splits = {name: split for name, split in named.items() if sizes[split] >= least}
    return splits if set(splits.values()) - {"train"} else {}


def _parts(file: TextFile) -> list[str]:
    """Its folders, and its name without a suffix. In `corpus.train` that is none."""
    *folders, name = map(unpacked_name, file.name.split("/"))
    return [*folders, name if file.suffix[1:] in _SPLIT_OF else stem_and_suffix(name)[0]]


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|\d+-of-\d+.*", " ", name).lower()
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[ _-]out", r"\1out", spaced)))


def _mark(file: TextFile) -> _Mark | None:
    """That of the outermost part of the path that is named exactly, else of the innermost."""
    is_code, is_page, marks = _CODE.fullmatch(file.suffix), _PAGE.fullmatch(file.suffix), []
    for depth, part in enumerate(_parts(file)[: -1 if is_code else None]):
        words = _words(part)
        # In a manual, training.md and dev/ are topics.
        named = [word for word in words if word in (SPLITS if is_page else _SPLIT_OF)]
        if named and "split" not in words[2:]:  # As in train_test_split.
            is_exact = tuple(named[-1:]) in map(_words, part.split(".")) and not (
                is_page or is_code
            )
            rest = tuple(word for word in words if word not in _SPLIT_OF)
            marks.append(_Mark(_SPLIT_OF[named[-1]], is_exact, depth, rest))
    return next((mark for mark in marks if mark.is_exact), marks[-1] if marks else None)

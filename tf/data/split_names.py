"""Which split a file belongs to, by its name and its folders' names.

Names count if they divide most of a corpus into train and held-out text, as Tales-train.txt and
Tales-test.txt do. Otherwise they are titles, but for a split's exact name at the top.
"""

import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.corpus_options import SPLITS
from ..system.errors import UserError
from ..system.text_files import TextFile, stem_and_suffix, unpacked_name

UNSPLIT = "all"  # The part that a corpus has when it has no splits of its own.

_WORDS = {
    "train": "train training trn",
    "valid": "valid validation val dev devel eval evaluation heldout holdout testa",
    "test": "test testing tst testb",
}
_SPLIT_OF = {w + end: s for s in SPLITS for w in _WORDS[s].split() for end in ("", "set", "data")}
_A_PAGE = 4096  # Bytes.
_NAMES, _MOST_IN_DOUBT = ("val", "dev", "devel", "eval", "evaluation"), 0.2  # Of people or topics.
_CODE = re.compile(r"\.(py|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|go|rs|java|kt|rb|php|sh|lua|jl|r)")
_PAGE = re.compile(r"\.(md|mdx|rst|html?|ya?ml|toml|ini|cfg)")


class _Mark(NamedTuple):
    """The splits of one text know each other by one of their `keys`: what else the names say."""

    split: str
    is_exact: bool
    depth: int
    keys: set[tuple[str, ...]]
    word: str


def split_of_each(files: Sequence[TextFile], *, chosen: bool) -> dict[str, str]:
    """By the names of those that are named for one. Empty unless something is held out.

    A name that is in doubt is none if the user has `chosen` all the files.
    """

    def share(names: Container[str]) -> float:
        return sum(file.size for file in files if file.name in names) / total

    marks = {file.name: mark for file in files if (mark := _mark(file))}
    trained = {key for mark in marks.values() if mark.split == "train" for key in mark.keys}
    held_out = {key for mark in marks.values() if mark.split != "train" for key in mark.keys}
    if not held_out or len(files) < 2:
        return {}
    total = sum(file.size for file in files) or 1
    all_are_named = bool(trained) and share({name for name in marks if " " not in name}) > 0.9
    twins = {  # Tales.txt beside Tales-test.txt
        file.name: words
        for file in files
        if file.name not in marks and (words := _words(_parts(file)[-1])) and words in held_out
    }
    trained.update(twins.values())
    splits = {
        name: split
        for name, (split, is_exact, _, keys, _) in marks.items()
        if is_exact or all_are_named or keys & (held_out if split == "train" else trained)
    }
    has_train = "train" in splits.values()
    # A program's requirements-dev.txt and test/ are not held out of it.
    if not has_train and share({f.name for f in files if _CODE.fullmatch(f.suffix)}) > 0.5:
        return {}
    if not (has_train or twins) or share(splits | twins) <= 0.5:
        top = len(Path(os.path.commonpath([f"./{file.name.lstrip('/')}" for file in files])).parts)
        named = {name: m.split for name, m in marks.items() if m.is_exact and m.depth <= top}
        shares = {s: share({name for name in named if named[name] == s}) for s in SPLITS}
        is_a_scrap = not shares["train"] and shares["test"] < min(_A_PAGE / total, 0.01)
        splits = {name: split for name, split in named.items() if split != "test" or not is_a_scrap}
        if share(splits) > _MOST_IN_DOUBT and all(marks[name].word in _NAMES for name in splits):
            if chosen:
                return {}
            raise UserError(
                f"By its name, {min(splits)} could be the valid split, which would hold out"
                f" {share(splits):.0%} of the text. If it is, rename it to valid. If not, give"
                " --files='*'."
            )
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
        named = [word for word in words if word in _SPLIT_OF]
        if is_page and "training" in named:  # In a manual that is a topic, and so is dev/ alone.
            continue
        if named and "split" not in words[2:]:  # As in train_test_split.
            is_exact = tuple(named[-1:]) in map(_words, part.split(".")) and not (
                is_page or is_code
            )
            keys = {tuple(word for word in words if word not in _SPLIT_OF)}
            keys |= {()} if words[0] == named[-1] and " " not in part else set()  # test_hard.txt
            marks.append(_Mark(_SPLIT_OF[named[-1]], is_exact, depth, keys, named[-1]))
    return next((mark for mark in marks if mark.is_exact), marks[-1] if marks else None)

"""Which split a file belongs to, by its name and its folders' names.

A name that is exactly a split's counts. A split's word within a longer name, or as the name of a
page, counts only beside a training file that is named to match.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..config.data import SPLITS

UNSPLIT = "all"  # The part that a corpus has when it has no splits of its own.

_WORDS = {
    "train": "train training trn",
    "valid": "valid validation val dev devel eval evaluation heldout holdout",
    "test": "test testing tst",
}
_SPLIT_OF = {w + end: s for s in SPLITS for w in _WORDS[s].split() for end in ("", "set", "data")}
_CODE = re.compile(r"\.(py|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|go|rs|java|kt|rb|php|sh|lua|jl|r)")
_PAGE = re.compile(r"\.(md|mdx|rst|html?|json|ya?ml|toml|ini|cfg)")


class _Mark(NamedTuple):
    """`rest` is what else the name says, by which the splits of one text know each other."""

    split: str
    is_exact: bool
    rest: tuple[str, ...]


def unpacked_name(name: str) -> str:
    return re.sub(r"(?i)\.(gz|bz2|xz|zstd?|zip)$", "", name)


def stem_and_suffix(name: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(name := unpacked_name(name))  # noqa: PTH122
    return (name, "") if suffix[1:].lower() in _SPLIT_OF else (stem, suffix.lower())


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|\d+-of-\d+.*", " ", name).lower()
    return tuple(re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[ _-]out", r"\1out", spaced)))


def _mark(path: str) -> _Mark | None:
    """That of the outermost part of the path that is named exactly, else of the innermost."""
    *folders, name = path.split("/")
    (stem, suffix), marks = stem_and_suffix(name), []
    is_code, is_page = _CODE.fullmatch(suffix), _PAGE.fullmatch(suffix)
    for part in [*map(unpacked_name, folders), *[stem] * (not is_code)]:
        words = _words(part)
        # In a manual, training.md and dev/ are topics.
        named = [word for word in words if word in (SPLITS if is_page else _SPLIT_OF)]
        if named and "split" not in words[2:]:  # As in train_test_split.
            is_exact = tuple(named[-1:]) in map(_words, part.split("."))
            is_exact |= named[-1] in ("valid", "heldout", "holdout")  # No title has these.
            rest = tuple(word for word in words if word not in _SPLIT_OF)
            marks.append(_Mark(_SPLIT_OF[named[-1]], is_exact and not (is_page or is_code), rest))
    return next((mark for mark in marks if mark.is_exact), marks[-1] if marks else None)


def split_of_each(paths: Mapping[str, int], *, use_all: bool) -> Sequence[str | None]:
    """Of paths with their sizes. Beside a named train the unnamed are in none, unless `use_all`."""
    marks = {path: mark for path in paths if (mark := _mark(path))}
    trained = {mark.rest for mark in marks.values() if mark.split == "train"}
    held_out = {mark.rest for mark in marks.values() if mark.split != "train"}
    all_are_named = bool(trained) and len(marks) == len(paths)
    others = (stem_and_suffix(path.rpartition("/")[2])[0] for path in paths if path not in marks)
    trained |= held_out.intersection(filter(None, map(_words, others)))  # Tales, Tales-test
    splits = {
        path: split
        for path, (split, is_exact, rest) in marks.items()
        if is_exact or all_are_named or rest in (held_out if split == "train" else trained)
    }
    code = sum(size for path, size in paths.items() if _CODE.fullmatch(stem_and_suffix(path)[1]))
    # A program's requirements-dev.txt and test/ are not held out of it.
    is_program = 2 * code > sum(paths.values()) and "train" not in splits.values()
    if len(paths) < 2 or is_program or set(splits.values()) <= {"train"}:
        return [UNSPLIT] * len(paths)
    usual = "train" if use_all or "train" not in splits.values() else None
    return [splits.get(path, usual) for path in paths]

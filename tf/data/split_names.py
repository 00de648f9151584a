"""Which files are named for a split. Three rules say so:

1. Files or folders whose names differ only in a split's word, as `Tales-train.txt` and
   `Tales-test.txt` or `en/train/` and `en/dev/` do, if they are nearly all of the corpus.
2. Otherwise, a file at the top whose name is just that word, such as `valid.txt`.
3. --valid_files and --test_files name any others, in place of those that the rules find.
"""

import collections
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence

from ..system.errors import UserError
from ..system.text_files import TextFile, stem_and_suffix, without_compression_suffix
from .find_files import matches

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val", "dev", "eval", "heldout"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_NEARLY_ALL = 0.9
# A space does not separate words here, because `The Train.txt` and `The Test.txt` are titles.
_BETWEEN_WORDS = re.compile(r"[._\d-]+|(?<=[a-z])(?=[A-Z])")
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?")  # As in train-00000-of-00002-a1b2.parquet.
# A project's eval.py and a manual's test.md or test.1 are about those things, and are no splits.
_CODE_OR_PAGE = re.compile(
    r"\.(py|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cs|go|rs|java|kt|rb|php|sh|lua|jl|r"
    r"|md|mdx|rst|[1-9]|html?|ya?ml|toml|ini|cfg)"
)

_Template = tuple[str, ...]  # A path without its split's word and without numbers.


def named_splits(
    files: Sequence[TextFile], patterns: Mapping[str, Sequence[str] | None]
) -> dict[str, str]:
    """Returns the split of each file that has one, by the file's name.

    The result is empty unless some file is held out. `patterns` has the values of --valid_files
    and --test_files, by split.
    """
    splits = (_by_common_template(files) or _by_exact_name(files)) if len(files) > 1 else {}
    for split, split_patterns in patterns.items():
        if split_patterns is not None:
            splits = {name: found for name, found in splits.items() if found != split}
    chosen: dict[str, str] = {}
    for split, split_patterns in patterns.items():
        for name in _matching(files, split_patterns or (), f"--{split}_files"):
            if chosen.setdefault(name, split) != split:
                raise UserError(f"--valid_files and --test_files both name {name}. Choose one.")
    splits |= chosen
    return splits if set(splits.values()) - {"train"} else {}


def split_words_in_names(files: Sequence[TextFile]) -> dict[str, str]:
    """Returns the split whose word each file's path has, whether or not the rules accept it."""
    found = {}
    for file in files:
        if not _CODE_OR_PAGE.fullmatch(file.suffix):
            for split, _ in _templates(file):
                found[file.name] = split
    return found


def is_nearly_all(names: Mapping[str, str], files: Sequence[TextFile]) -> bool:
    named_bytes = sum(file.size for file in files if file.name in names)
    return named_bytes >= _NEARLY_ALL * sum(file.size for file in files)


def _matching(files: Sequence[TextFile], patterns: Sequence[str], flag: str) -> Iterator[str]:
    for pattern in filter(None, patterns):  # An empty one says that no file is in this split.
        names = [file.name for file in files if matches(file, [pattern])]
        if not names:
            raise UserError(
                f"{flag}={pattern} matches none of the files that are read. Give a path within"
                f" --data_dir, such as {files[-1].name}, or a pattern such as 'held-out/*'."
            )
        yield from names


def _by_common_template(files: Sequence[TextFile]) -> dict[str, str]:
    templates_of = {}
    for file in files:
        templates = list(_templates(file))
        if templates:
            templates_of[file.name] = templates
    splits_with: dict[_Template, set[str]] = collections.defaultdict(set)
    for templates in templates_of.values():
        for split, template in templates:
            splits_with[template].add(split)

    splits: dict[str, str] = {}
    for name, templates in templates_of.items():
        for split, template in templates:
            if "train" in splits_with[template] and len(splits_with[template]) > 1:
                splits.setdefault(name, split)  # In train/the-test.txt, the folder decides.
    return splits if is_nearly_all(splits, files) else {}


def _templates(file: TextFile) -> Iterator[tuple[str, _Template]]:
    """Yields each split's word in a file's path, outermost first, with what surrounds it."""
    *folders, base_name = map(without_compression_suffix, file.name.split("/"))
    stem, suffix = stem_and_suffix(base_name)
    parts = [*folders, base_name if suffix[1:] in _SPLIT_OF_WORD else stem]  # As in corpus.train.
    for depth, part in enumerate(parts):
        words = [word.lower() for word in _BETWEEN_WORDS.split(_SHARD_NUMBER.sub("", part)) if word]
        for index, word in enumerate(words):
            if word in _SPLIT_OF_WORD:
                around = (*parts[:depth], "/", *words[:index], "*", *words[index + 1 :])
                yield _SPLIT_OF_WORD[word], around


def _by_exact_name(files: Sequence[TextFile]) -> dict[str, str]:
    # An archive may hold one folder with everything in it. Then that is the top.
    top = posixpath.commonpath([posixpath.dirname(file.name.lstrip("/")) for file in files])
    splits = {}
    for file in files:
        folder, _, base_name = file.name.rpartition("/")
        stem, suffix = stem_and_suffix(base_name)
        if folder == top and stem.lower() in _SPLIT_OF_WORD and not _CODE_OR_PAGE.fullmatch(suffix):
            splits[file.name] = _SPLIT_OF_WORD[stem.lower()]
    return splits

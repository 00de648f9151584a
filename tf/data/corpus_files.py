"""The files of a corpus, divided among its splits, and the digests that identify their content."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..config.corpus_options import LM1B_SHARDS, LM1B_VOCABULARY, SPLITS, CorpusConfig
from ..system.errors import UserError
from ..system.files import digest, file_state
from ..system.text_files import TextFile
from . import split_names
from .find_files import SkippedFile, find_files
from .readers import registry

UNSPLIT = "all"  # The one part of a corpus that has no named splits.


class MissingText(UserError):
    """The corpus lacks text. That is no error if its ids or its records are there."""


class TextDigests(NamedTuple):
    """Identifies a corpus's text. Models and manifests store these, so they must never change."""

    stamp: str  # Of the files' names, sizes and times. If it is the same, so is the content.
    whole: str  # Of the content of all files, in any order and under any names.
    parts: dict[str, str]  # Of the content of each part's files, in order.
    # How many files each reader gets, as in "CSV: 2, JSON: 1". Plain text is not counted. The same
    # bytes give other text once their file has another suffix, or a new reader takes that suffix.
    formats: str = ""


@dataclasses.dataclass(frozen=True)
class CorpusFiles:
    """`parts` has the files of each named split, or all files under UNSPLIT. Train comes first."""

    path: Path
    parts: dict[str, list[TextFile]]
    skipped: Sequence[SkippedFile] = ()
    # Whether train has files such as book.txt beside valid.txt, whose names say no split.
    has_files_without_split_name: bool = False
    # Files that are training text, although their names hint at a held-out split.
    doubtful_names: Sequence[str] = ()

    @property
    def all(self) -> list[TextFile]:
        return list(itertools.chain(*self.parts.values()))

    @property
    def splits_to_draw(self) -> tuple[str, ...]:
        """The splits that have no files, and are held out of the training text instead."""
        if UNSPLIT in self.parts:
            return ("valid", "test")
        return () if "valid" in self.parts else ("valid",)

    def only_train(self) -> "CorpusFiles":
        """Returns the corpus without its held-out files, for a quick look at it."""
        part, files = next(iter(self.parts.items()))
        return CorpusFiles(self.path, {part: files})

    def describe(self, split: str) -> str:
        """Returns the path of a split's text for messages: its one file, or else the corpus."""
        files = self.parts.get(split) or next(iter(self.parts.values()))
        return str(files[0] if len(files) == 1 else self.path)

    def stamp(self) -> str:
        return digest(
            digest([f"{part}:{file.name}", file_state(file.path)])
            for part, files in self.parts.items()
            for file in files
        )

    def formats(self) -> str:
        """Returns the `formats` of `TextDigests`."""
        counts = collections.Counter(registry.format_by_suffix(file).name for file in self.all)
        del counts[registry.PLAIN_TEXT.name]
        return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))

    def digests(self, stamp: str) -> TextDigests:
        """Reads every file. `stamp` is the result of `stamp()`."""
        of_files = {
            part: [file_digest(file.path) for file in files] for part, files in self.parts.items()
        }
        whole = digest(sorted(itertools.chain(*of_files.values())))
        return TextDigests(stamp, whole, {part: digest(each) for part, each in of_files.items()})


def find_corpus_files(
    path: Path, config: CorpusConfig, unread_before: Collection[str] | None = None
) -> CorpusFiles:
    """Divides the files under `path` among the splits.

    For the corpus of a trained model, `unread_before` names the files that its run did not read.
    Any other file without a split's name has been added since, and is training text.
    """
    if config.dataset in (None, "custom"):
        return _custom_files(path, config, unread_before)
    return _standard_files(path, config.dataset)


def _standard_files(path: Path, dataset: str) -> CorpusFiles:
    if not path.is_dir():
        raise UserError(
            f"--dataset={dataset} needs a folder with train.txt, valid.txt and test.txt. For the"
            f" one file {path}, use --dataset=custom."
        )
    # The second and third are the names in the published archives.
    patterns = {s: [f"{s}.txt", f"wiki.{s}.tokens", f"ptb.{s}.txt"] for s in SPLITS}
    if dataset == "lm1b":
        patterns = {"train": [LM1B_SHARDS], "valid": ["valid.txt"], "test": ["valid.txt"]}
        patterns["vocabulary"] = [LM1B_VOCABULARY]
    parts = {}
    for part, alternatives in patterns.items():
        matches = (sorted(path.glob(pattern)) for pattern in alternatives)
        found = next(filter(None, matches), None)
        if not found:
            raise MissingText(
                f"{path} has no {alternatives[0]}. Download the data set with `bash getdata.sh"
                f" {dataset}`, or use --dataset=custom for text of your own."
            )
        parts[part] = [TextFile(path, file.relative_to(path).as_posix()) for file in found]
    return CorpusFiles(path, parts)


def _custom_files(
    path: Path, config: CorpusConfig, unread_before: Collection[str] | None
) -> CorpusFiles:
    files, skipped = find_files(path, config.files, plain_text=bool(config.plain_text))
    if not files:
        reasons = ", ".join(dict.fromkeys(entry.reason for entry in skipped))
        detail = f", only files that are {reasons}" if reasons else ""
        raise MissingText(f"{path} has no text files{detail}. Check --data_dir and --files.")

    patterns = {"valid": config.valid_files, "test": config.test_files}
    split_of = split_names.named_splits(files, patterns)
    if not split_of:
        has_flags = bool(config.files or config.valid_files or config.test_files)
        doubtful = [] if has_flags or unread_before is not None else _doubtful_names(files)
        parts = {UNSPLIT: _without_duplicates(files, skipped)}
        return CorpusFiles(path, parts, skipped, doubtful_names=doubtful)

    def is_wanted(file: TextFile) -> bool:
        return bool(config.files) or (unread_before is not None and file.name not in unread_before)

    return _with_named_splits(path, files, skipped, split_of, is_wanted)


def _doubtful_names(files: Sequence[TextFile]) -> list[str]:
    """Returns the files that the user may mean to hold out, and asks if that is likely."""
    hinted = split_names.split_words_in_names(files) if len(files) > 1 else {}
    held_out = [name for name, split in hinted.items() if split != "train"]
    if held_out and len(held_out) < len(hinted) and split_names.is_nearly_all(hinted, files):
        name = held_out[0]
        raise UserError(
            f"{name} may be meant as a {hinted[name]} split, but its name differs from the training"
            f" file's in more than that word. Give --{hinted[name]}_files={name!r} to hold it out,"
            " or --files='*' to train on all files."
        )
    return held_out


def _with_named_splits(
    path: Path,
    files: Sequence[TextFile],
    skipped: list[SkippedFile],
    split_of: Mapping[str, str],
    is_wanted: Callable[[TextFile], bool],
) -> CorpusFiles:
    """Files without a split's name are training text. Beside a train file, only if `is_wanted`."""
    named = [file for file in files if file.name in split_of]
    others = [file for file in files if file.name not in split_of]
    unnamed = _without_duplicates(others, skipped, already_read=named)
    if "train" in split_of.values():
        skipped.extend(_skipped_as_unnamed(file) for file in unnamed if not is_wanted(file))
        unnamed = list(filter(is_wanted, unnamed))

    parts = {}
    for split in SPLITS:
        split_files = [file for file in named if split_of[file.name] == split]
        split_files = _without_duplicates(split_files, skipped)
        if split == "train":
            split_files = sorted([*split_files, *unnamed], key=lambda file: file.name)
        if split_files:
            parts[split] = split_files
    if "train" not in parts:
        raise MissingText(
            f"{path} has no train split. Add train.txt, or give one file as --data_dir to have it"
            " split."
        )
    return CorpusFiles(path, parts, skipped, has_files_without_split_name=bool(unnamed))


def _skipped_as_unnamed(file: TextFile) -> SkippedFile:
    error = (
        f"{file} is not named for a split, but other files are. Give --files='*' to train on it, or"
        " name it with --valid_files or --test_files."
    )
    return SkippedFile(file, "not named for a split", file.size, error)


def _without_duplicates(
    files: Sequence[TextFile], skipped: list[SkippedFile], already_read: Sequence[TextFile] = ()
) -> list[TextFile]:
    """Returns the first file of each content, and adds the others to `skipped`."""
    if len(files) + len(already_read) < 2 or not files:
        return list(files)
    finder = _DuplicateFinder()
    for file in already_read:
        finder.is_duplicate(file)
    unique = []
    for file in files:
        if finder.is_duplicate(file):
            skipped.append(SkippedFile(file, "the same as another file"))
        else:
            unique.append(file)
    return unique


class _DuplicateFinder:
    """Compares unpacked content. A file is read to its end only if another starts the same."""

    def __init__(self) -> None:
        self._first_with_head: dict[int, TextFile | None] = {}  # None once it has been digested.
        self._digests: set[bytes] = set()

    def is_duplicate(self, file: TextFile) -> bool:
        """Returns whether an earlier file had the same content."""
        try:
            head = hash(file.head())
            if head == hash(b""):  # Empty files are no one's copies.
                return False
            if head not in self._first_with_head:
                self._first_with_head[head] = file
                return False
            first = self._first_with_head[head]
            self._first_with_head[head] = None
            if first:
                self._add(first)
        except UserError:  # Reading the damaged file will fail too, and count it as lost.
            return False
        return not self._add(file)

    def _add(self, file: TextFile) -> bool:
        """Returns whether the file's content is new."""
        sha = hashlib.sha256()
        try:
            for block in file.blocks():
                sha.update(block)
        except UserError:
            return True
        is_new = sha.digest() not in self._digests
        self._digests.add(sha.digest())
        return is_new


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file as it is stored."""
    return _sha256(path, *file_state(path))


@functools.lru_cache(256)  # The members of an archive share its digest.
def _sha256(path: Path, *state: int) -> str:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(lambda: file.read(2**18), b""):
            sha.update(block)
    return sha.hexdigest()

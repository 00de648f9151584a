"""Reads the files of a corpus as documents, and stops if too much of its text would be lost."""

import array
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.corpus_options import DEFAULT_SEPARATOR, CorpusConfig
from ..system.console import progress_bar
from ..system.errors import UserError
from ..system.text_files import TextFile, stem_and_suffix
from .corpus_files import UNSPLIT, CorpusFiles
from .decoded_text import BLOCK, DecodedText
from .documents import Piece, is_sorted_list, read_documents
from .find_files import SkippedFile, unreadable
from .readers import registry
from .readers.record_reader import RecordReader

MAX_LOST_FRACTION = 0.1


class EarlierReading(NamedTuple):
    """What a run has read of its corpus, before that corpus changed."""

    text_bytes: int
    columns: Sequence[str] = ()
    lost_files: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class CorpusText:
    """The documents of a corpus, and an account of the reading."""

    files: CorpusFiles
    decoded: DecodedText
    documents: dict[str, np.ndarray]  # An array of BLOCK for each split. Unsplit text is train.
    holds_ids: bool
    text_bytes: array.array  # Of each file in `files.all`. It is 0 for one that was skipped.
    skipped: Sequence[SkippedFile]
    columns: Sequence[str]  # The columns of tables that were read.
    sorted_lists: Sequence[TextFile]  # The files that were read line by line for that reason.

    def read_files(self) -> Iterator[tuple[TextFile, int]]:
        """Yields each file that gave text, with the bytes of that text."""
        pairs = zip(self.files.all, self.text_bytes, strict=True)
        return ((file, size) for file, size in pairs if size)


def read_corpus(
    files: CorpusFiles,
    config: CorpusConfig,
    *,
    scratch: Path | None = None,
    keeps_origins: bool = False,
    is_list: bool = False,
    earlier: EarlierReading | None = None,
) -> CorpusText:
    """Decodes all files into a scratch file in the folder `scratch`.

    With `is_list`, each line of plain text is a document unless a flag says otherwise.
    A run that resumes gives its `earlier` reading. It keeps its columns, and files that cannot be
    read stop it only if it would have less text than before.
    """
    reader = RecordReader(files.all, config, earlier_columns=earlier.columns if earlier else ())
    reading = _Reading(files, reader, DecodedText(scratch, keeps_origins=keeps_origins))
    documents = {}
    for part, part_files in files.parts.items():
        split = "train" if part == UNSPLIT else part
        # Held-out files are cut as the training files were, whether or not they are sorted.
        lists = None if split == "train" and not is_list else is_list
        documents[split] = reading.read_part(part_files, lists, allows_loss=earlier is not None)
        is_list = is_list or (split == "train" and len(reading.sorted_lists) == len(part_files))
        if not len(documents[split]):
            what = "The corpus" if part == UNSPLIT else f"The {part} split"
            raise UserError(
                f"{what} is empty: there is no text in {files.describe(part)}. Check the path and"
                " the file's content."
            )

    skipped = [*files.skipped, *reading.skipped]
    if not earlier or reading.decoded.size < (1 - MAX_LOST_FRACTION) * earlier.text_bytes:
        _require_little_loss(skipped, reading.read_bytes, files.path)
    _require_flags_applied(reader, files.path)
    return CorpusText(
        files,
        reading.decoded,
        documents,
        reading.holds_ids,
        reading.text_bytes,
        skipped,
        list(reader.columns_used),
        reading.sorted_lists,
    )


class _Reading:
    """Reads one file after another. A file that cannot be read is skipped as a whole."""

    def __init__(self, files: CorpusFiles, reader: RecordReader, decoded: DecodedText) -> None:
        self._files = files
        self.reader = reader
        self.decoded = decoded
        self.holds_ids = self._starts_with_ids(max(files.all, key=lambda file: file.size))
        self.text_bytes = array.array("q")
        self.skipped: list[SkippedFile] = []
        self.read_bytes = 0
        self.sorted_lists: list[TextFile] = []

    def _starts_with_ids(self, file: TextFile) -> bool:
        if (
            registry.format_by_suffix(file) is not registry.PLAIN_TEXT
            or self.reader.config.text_field
        ):
            with contextlib.suppress(UserError):  # It is reported when the file is read.
                records = self.reader.records(file, self.reader.format_of(file))
                return next((record.holds_ids for record in records if record.text), False)
        return False

    def read_part(
        self, files: Sequence[TextFile], are_lists: bool | None, *, allows_loss: bool
    ) -> np.ndarray:
        """Returns the documents of one split's files. If `are_lists` is None, each file shows."""
        documents = array.array("q")
        read_before = self.read_bytes
        skipped_before = len(self.skipped)
        for file in progress_bar("Reading", len(files), iterable=files, unit=" files", delay=1):
            size_before = self.decoded.size
            try:
                documents += self._read_file(file, are_lists)
                self.read_bytes += max(file.size, self.decoded.size - size_before)
            except UserError as error:
                if len(files) == 1:
                    raise
                self.skipped.append(self._skipped(file, str(error)))
            self.text_bytes.append(self.decoded.size - size_before)
        if not (allows_loss and documents):
            skipped = self.skipped[skipped_before:]
            _require_little_loss(skipped, self.read_bytes - read_before, self._files.path)
        return np.frombuffer(documents, BLOCK)

    def _read_file(self, file: TextFile, is_list: bool | None) -> "array.array[int]":
        file_format = self.reader.format_of(file)
        is_sorted = is_list is None and is_sorted_list(self.reader, file, file_format)
        pieces = read_documents(self.reader, file, file_format, is_list=bool(is_list) or is_sorted)
        size_before = self.decoded.size
        documents = self.decoded.add(self._checked(pieces, file), file)
        if self.decoded.size == size_before:
            self.skipped.append(SkippedFile(file, "without text"))
        if is_sorted:
            self.sorted_lists.append(file)
        return documents

    def _checked(self, pieces: Iterable[Piece], file: TextFile) -> Iterator[Piece]:
        """Passes pieces on, and refuses token ids among text or text among token ids."""
        for piece in pieces:
            if piece.text and piece.record.holds_ids != self.holds_ids:
                kinds = ("text", "token ids") if self.holds_ids else ("token ids", "text")
                raise UserError(
                    f"{file} has {kinds[0]} on line {piece.line}, but the corpus is {kinds[1]}."
                    " Choose the files of one kind with --files."
                )
            yield piece

    def _skipped(self, file: TextFile, error: str) -> SkippedFile:
        stem, suffix = stem_and_suffix(file.name)
        if suffix == ".json" and stem in self._names_of_other_files:
            return SkippedFile(file, "JSON without text that describes a file of the same name")
        return unreadable(file, error)

    @functools.cached_property
    def _names_of_other_files(self) -> set[str]:
        """With and without their suffixes: page.json or page.html.json may describe page.html."""
        names = [file.name for file in self._files.all if file.suffix != ".json"]
        return {*names, *(stem_and_suffix(name)[0] for name in names)}


def _require_flags_applied(reader: RecordReader, path: Path) -> None:
    """Refuses a flag that has changed nothing, since it is probably misspelt."""
    config = reader.config
    has_own_separator = config.document_separator not in (None, "", DEFAULT_SEPARATOR)
    if has_own_separator and not reader.has_found_separator:
        raise UserError(
            f"--document_separator={config.document_separator!r} does not occur in {path}."
            " Check its spelling, or leave the flag out."
        )
    if config.text_field and not reader.columns_used:
        raise UserError(
            f"No CSV, JSON or Parquet file in {path} has the column {config.text_field[0]!r}. Check"
            " --text_field. If such files have another suffix, choose them, as in --files='*.txt'."
        )


def _require_little_loss(skipped: Sequence[SkippedFile], read_bytes: int, path: Path) -> None:
    lost = sorted((entry for entry in skipped if entry.lost_bytes), key=lambda e: -e.lost_bytes)
    lost_bytes = sum(entry.lost_bytes for entry in lost)
    if lost_bytes <= MAX_LOST_FRACTION * (lost_bytes + read_bytes):
        return
    raise UserError(
        f"{lost_bytes / (lost_bytes + read_bytes):.0%} of the text in {path} would be lost, in"
        f" {some_names(entry.file for entry in lost)}. {lost[0].error} To go on without such"
        " files, name those to read with --files, as in --files='*.txt'."
    )


def some_names(files: Iterable[TextFile], most: int = 5) -> str:
    """Returns the first few names for a message, and says how many more there are."""
    remaining = iter(files)
    names = ", ".join(file.name for file in itertools.islice(remaining, most))
    others = sum(1 for _ in remaining)
    return f"{names} and {others:,} more" if others else names

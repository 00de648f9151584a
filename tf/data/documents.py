"""What one document is, for `train`, `eval` and `score` alike.

    By default             a record: a plain file, a row of a table, a sequence, a notebook
    --documents=files      all the records of a file, in order
    --documents=lines      a line of a record. This is the default for a sorted list
    --documents=paragraphs the lines between blank lines
    --group_by=COLUMN      the rows of a table that share a value, in order
    --document_separator   the text between two separators, by default `<|endoftext|>`

A document may be far larger than memory, so documents are a stream of pieces.
"""

import array
import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..config.corpus_options import DEFAULT_SEPARATOR
from ..system.errors import UserError
from ..system.text_files import TextFile, newline_of
from .readers import registry
from .readers.field_text import is_null, value_at
from .readers.record import Record
from .readers.record_reader import RecordReader, place_of
from .readers.registry import FileFormat

_FEWEST_LINES_IN_A_LIST = 20
_LOOKAHEAD = 1024  # Characters. A boundary this close to the end of a piece may go on in the next.


class Piece(NamedTuple):
    """A part of a document, or all of it."""

    text: str
    ends_document: bool
    line: int  # Where it starts in its file.
    record: Record  # The record that it came from.


def read_documents(
    reader: RecordReader, file: TextFile, file_format: FileFormat, *, is_list: bool = False
) -> Iterator[Piece]:
    """Yields the documents of a file. Some may be blank.

    With `is_list`, each line of plain text is a document unless a flag says otherwise.
    """
    config = reader.config
    records = reader.records(file, file_format)
    if config.group_by:
        return _grouped(records, config.group_by, str(file), file_format)
    if config.documents == "files":
        return _joined(records)

    pieces: Iterator[Piece] = itertools.chain.from_iterable(map(_pieces_of, records))
    separator = (
        DEFAULT_SEPARATOR if config.document_separator is None else config.document_separator
    )
    if separator:
        pieces = _cut(pieces, functools.partial(_separator_boundary, separator))
    if config.document_separator:
        pieces = _noting_separators(pieces, reader)
    unit = config.documents
    if is_list and file_format is registry.PLAIN_TEXT and not config.defines_documents:
        unit = "lines"
    if unit:
        pieces = _cut(pieces, functools.partial(_line_boundary, unit))
    return pieces


def _noting_separators(pieces: Iterable[Piece], reader: RecordReader) -> Iterator[Piece]:
    """Passes pieces on, and tells `reader` if some record has given more than one document."""
    record_that_ended = None
    for piece in pieces:
        if piece.record is record_that_ended:
            reader.has_found_separator = True
        if piece.ends_document:
            record_that_ended = piece.record
        yield piece


def is_sorted_list(reader: RecordReader, file: TextFile, file_format: FileFormat) -> bool:
    """Returns whether a file is plain text whose lines are sorted, such as a list of names.

    Read as one document, such a list would teach the model only its order.
    """
    if reader.config.defines_documents or file_format is not registry.PLAIN_TEXT:
        return False
    lines = (
        line.strip()
        for piece in next(registry.PLAIN_TEXT.read(file, reader.options)).text or ()
        for line in piece.encode().splitlines()
    )
    # Running text may have line numbers or times in order, so digits do not count.
    keys = (line.translate(None, b"0123456789").lower() or line for line in lines if line)
    rising = 0
    falling = 0
    for first, second in itertools.pairwise(keys):
        rising += first < second
        falling += first > second
        # Programs sort in their own ways, so a few lines may be out of order.
        if min(rising, falling) > 3 + max(rising, falling) // 10:
            return False
    return max(rising, falling) >= _FEWEST_LINES_IN_A_LIST + 20 * min(rising, falling)


def group_key(record: Record, columns: Sequence[str], place: str) -> tuple[str, ...]:
    """Returns a row's values in the columns of --group_by."""
    values = [value_at(record.fields, column, place) for column in columns]
    for column, value in zip(columns, values, strict=True):
        if is_null(value):
            raise UserError(f"{place} has no value in {column!r}, which --group_by needs. Add one.")
    return tuple(map(str, values))


def _pieces_of(record: Record) -> Iterator[Piece]:
    """Yields a record as one document."""
    if record.text is None or isinstance(record.text, str):
        yield Piece(record.text or "", True, record.line, record)
        return
    line = record.line
    text = next(record.text, "")
    newline = newline_of(text)
    for following in record.text:
        yield Piece(text, False, line, record)
        if record.is_verbatim:
            line += text.count(newline)
        text = following
    yield Piece(text, True, line, record)


# Joining records.


def _joined(records: Iterable[Record]) -> Iterator[Piece]:
    """Yields all records as one document, in which each record starts a line."""
    last = None
    for record in records:
        if last and not last.text.endswith("\n"):
            last = last._replace(text="\n")
            yield last
        for piece in _pieces_of(record):
            if piece.text:
                last = piece._replace(ends_document=False)
                yield last
    if last:
        yield last._replace(text="", ends_document=True)


def _grouped(
    records: Iterable[Record], columns: Sequence[str], source: str, file_format: FileFormat
) -> Iterator[Piece]:
    """Yields a document for each value of `columns`. Its rows need not follow each other."""
    # For each group, the line, the offset in the scratch file and the size of each of its rows.
    rows_of: dict[tuple[str, ...], array.array[int]] = {}
    holds_ids = False
    with tempfile.TemporaryFile() as scratch:
        for record in records:
            if isinstance(record.text, str) and record.text:
                key = group_key(record, columns, place_of(record, source, file_format))
                row = (record.line, scratch.tell(), scratch.write(record.text.encode()))
                rows_of.setdefault(key, array.array("q")).extend(row)
                holds_ids |= record.holds_ids

        def read_group(key: tuple[str, ...]) -> Iterator[Record]:
            fields = dict(zip(columns, key, strict=True))
            rows = rows_of[key]
            for line, offset, size in zip(rows[0::3], rows[1::3], rows[2::3], strict=True):
                scratch.seek(offset)
                yield Record(line, scratch.read(size).decode(), fields, holds_ids=holds_ids)

        for key in rows_of:
            yield from _joined(read_group(key))


# Cutting records.


class _Boundary(NamedTuple):
    """What lies between two documents. If it starts with a line end, the first one keeps that."""

    pattern: re.Pattern[str]
    starts_with_line_end: bool
    newline: str


def _newline_in(first_piece: Piece) -> str:
    return newline_of(first_piece.text) if first_piece.record.is_verbatim else "\n"


def _line_boundary(unit: str, first_piece: Piece) -> _Boundary:
    if first_piece.record.holds_ids:
        raise UserError(f"Token ids have no {unit}. Leave --documents={unit} out.")
    newline = _newline_in(first_piece)
    blank_lines = rf"(?:[^\S{newline}]*{newline})+" if unit == "paragraphs" else ""
    return _Boundary(re.compile(newline + blank_lines), True, newline)


def _separator_boundary(separator: str, first_piece: Piece) -> _Boundary:
    """A separator such as `%` that has a line of its own is no separator in `50%`."""
    anywhere, on_its_own_line = _separator_boundaries(separator, _newline_in(first_piece))
    if separator == DEFAULT_SEPARATOR:
        return anywhere
    has_own_line = on_its_own_line.pattern.search(anywhere.newline + first_piece.text)
    return on_its_own_line if has_own_line else anywhere


@functools.cache
def _separator_boundaries(separator: str, newline: str) -> tuple[_Boundary, _Boundary]:
    space = rf"[^\S{newline}]*"
    blank_lines = f"(?:{space}{newline})*"
    anywhere = re.escape(separator) + blank_lines
    own_lines = rf"{newline}(?:{space}{re.escape(separator)}{space}(?:{newline}|\Z){blank_lines})+"
    return (
        _Boundary(re.compile(anywhere), False, newline),
        _Boundary(re.compile(own_lines), True, newline),
    )


def _cut(pieces: Iterable[Piece], boundary_for: Callable[[Piece], _Boundary]) -> Iterator[Piece]:
    """Cuts each document at its boundaries. `boundary_for` gets the document's first piece."""
    cutter = None
    for piece in pieces:
        if cutter is None:
            boundary = boundary_for(piece)
            if piece.ends_document and not boundary.pattern.search(boundary.newline + piece.text):
                yield piece  # Most rows of a table have nothing to cut.
                continue
            cutter = _Cutter(boundary, piece.line)
        yield from cutter.add(piece)
        if piece.ends_document:
            cutter = None


class _Cutter:
    """Cuts one document, whose pieces may end in the middle of a boundary."""

    def __init__(self, boundary: _Boundary, line: int) -> None:
        self._boundary = boundary
        self._line = line
        # A line end before the text lets a boundary match on its first line. It is never yielded.
        self._held_back = boundary.newline
        self._start = 1

    def add(self, piece: Piece) -> Iterator[Piece]:
        """Yields as much of the text so far as is certain to be on one side of a boundary."""
        text = self._held_back + piece.text
        start = self._start
        certain = len(text) if piece.ends_document else len(text) - _LOOKAHEAD
        for match in self._boundary.pattern.finditer(text):
            if match.end() > certain:
                certain = min(certain, match.start())
                break
            end = match.start() + self._boundary.starts_with_line_end
            yield Piece(text[start:end], True, self._line, piece.record)
            self._advance(piece.record, text, start, match.end())
            start = match.end()
        if certain > start or piece.ends_document:
            yield Piece(text[start:certain], piece.ends_document, self._line, piece.record)
            self._advance(piece.record, text, start, certain)
            start = certain
        if start == self._start:  # Nothing was yielded.
            self._held_back = text
        else:
            self._held_back = text[start:]
            self._start = 0

    def _advance(self, record: Record, text: str, start: int, stop: int) -> None:
        if record.is_verbatim:
            self._line += text.count(self._boundary.newline, start, stop)

"""Tells plain text from tables, and reads a file or a stream of either as records."""

import contextlib
import csv
import dataclasses
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..console import log
from ..errors import UserError
from . import old_tables as tables
from .columns import find_layout
from .decoding import PARQUET_START, ZIP_START, TextFile, decode, members, split_lines, unpack
from .old_tables import Record, RecordSource

__all__ = ["Record", "RecordSource"]

MAX_RECORD_LENGTH = 2**27  # In characters, for a row of a corpus.
MAX_SCORED_LENGTH = 2**22
TABLE_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}

_SAMPLE_CHARACTERS = 2**16
_JSON_START = re.compile(r'(\s*null\s*\n)*\s*(\[\s*)?\{\s*"')
_SURE_ROWS = 5  # As many of one width make a table likely.


@dataclasses.dataclass(frozen=True)
class RecordReader:
    encoding: str | None = None
    text_field: str | None = None
    plain_text: bool | None = None
    limit: int = MAX_RECORD_LENGTH

    def pieces(self, file: TextFile) -> Iterator[str]:
        return decode(file.blocks(), str(file), self.encoding)

    def format_of(self, file: TextFile) -> tuple[str, bool]:
        """The format, and whether a file that is taken for plain text looks like a table."""
        if next(file.blocks(), b"").startswith(PARQUET_START):
            return "parquet", False
        if self.plain_text:
            return "text", False
        if file.suffix in TABLE_SUFFIXES:
            return TABLE_SUFFIXES[file.suffix], False
        return self.format_by_content(_start(self.pieces(file)))

    def format_by_content(self, start: str) -> tuple[str, bool]:
        lines = start.splitlines(keepends=True)[: 4 * _SURE_ROWS]
        if _JSON_START.match(start):
            line = next(line for line in lines if line.strip() not in ("", "null"))
            has_text = re.search(r'"text"\s*:', line, re.IGNORECASE) and _is_one_object(line)
            return ("jsonl", False) if self.text_field or has_text else ("text", True)
        if self.text_field:
            return "csv", False
        layout = find_layout(lines, "text")
        # In prose a space follows each comma.
        is_table = layout.width > 1 and not any(map(_has_spaced_commas, lines[:1]))
        if is_table and layout.names("text") and not layout.spaced:
            return "csv", False
        return "text", is_table and layout.regularity > 0.9 and len(layout.sample) >= _SURE_ROWS

    def open(self, file: TextFile, format: str, *, with_cells: bool = False) -> RecordSource:
        name, field = str(file), self.text_field

        def arrivals() -> Iterator[list[str]]:
            return split_lines(self.pieces(file), name, self.limit)

        def lines() -> Iterator[str]:
            return itertools.chain.from_iterable(arrivals())

        if format == "parquet":
            return tables.parquet_records(file, field, self.limit, with_cells=with_cells)
        if format == "jsonl":
            return tables.json_records(arrivals(), name, field)
        if format == "text":
            return tables.plain_records(arrivals())
        csv.field_size_limit(max(self.limit, csv.field_size_limit()))
        layout = find_layout(_sample(lines()), field or "text")
        return tables.csv_records(lines, layout, name, field, self.limit)


def _start(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        text += piece
        if len(text) >= _SAMPLE_CHARACTERS:
            break
    return text[:_SAMPLE_CHARACTERS]


def _sample(lines: Iterable[str]) -> list[str]:
    """The first lines, as far as they are short enough to try each separator on."""
    sample, length = [], 0
    for line in itertools.islice(lines, 10 * tables.SAMPLE_ROWS):
        sample.append(line)
        if (length := length + len(line)) > 16 * _SAMPLE_CHARACTERS and len(sample) > _SURE_ROWS:
            break
    return sample


def _is_one_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return len(line) > _SAMPLE_CHARACTERS // 2  # Its end is beyond the sample.


def _has_spaced_commas(line: str) -> bool:
    return "\t" not in line and 0 < line.count(", ") == line.count(",")


def table_warning(name: str) -> str:
    return (
        f"{name} looks like a table or JSON, but is read as plain text. Name the column of text"
        " with --text_field, or confirm this reading with --plain_text."
    )


@contextlib.contextmanager
def open_records(
    name: str,
    encoding: str | None = None,
    text_field: str | None = None,
    plain_text: bool | None = False,
    limit: int = MAX_SCORED_LENGTH,
) -> Iterator[RecordSource]:
    """The records of a file, a pipe, or `-` for standard input. `limit` is in characters."""
    reader, path = RecordReader(encoding, text_field, plain_text, limit), Path(name).expanduser()
    with contextlib.ExitStack() as stack:
        if name != "-" and path.is_file():
            yield _file_records(reader, TextFile(path))
            return
        if name == "-" and sys.stdin is None:
            raise UserError("Standard input is closed. Name a file instead.")
        opened = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
        name = "Standard input" if name == "-" else name
        blocks = unpack(opened, name, whole_blocks=False)
        first = next(blocks, b"")
        blocks = itertools.chain([first], blocks)
        format = _stream_format(reader, first, name)
        lines = split_lines(decode(blocks, name, encoding), name, limit)
        if format == "text":
            yield tables.plain_records(lines)
        elif format == "jsonl":
            yield tables.json_records(lines, name, text_field)
        else:  # The other formats are read more than once.
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            copy.writelines(blocks)
            copy.flush()
            yield _file_records(reader, TextFile(Path(copy.name), label=name))


def _stream_format(reader: RecordReader, first: bytes, name: str) -> str:
    """By the bytes that came first, as whoever sends them may be waiting for an answer."""
    if first.startswith((PARQUET_START, ZIP_START)):
        return "binary"
    if reader.plain_text:
        return "text"
    start = first.decode(reader.encoding or json.detect_encoding(first), "replace")
    format, doubtful = reader.format_by_content(start.removeprefix("\ufeff")[:_SAMPLE_CHARACTERS])
    if doubtful:
        log.warning(table_warning(name))
    return format


def _file_records(reader: RecordReader, file: TextFile) -> RecordSource:
    inside = members(file)
    if len(inside) != 1:
        raise UserError(f"{file} holds {len(inside)} files. Unpack it, and name one of them.")
    format, doubtful = reader.format_of(inside[0])
    if doubtful:
        log.warning(table_warning(str(inside[0])))
    return reader.open(inside[0], format, with_cells=True)

"""Reads any file as records that have text: picks the format's reader, and a table's column."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ...config.corpus_options import CorpusConfig
from ...system.errors import UserError
from ...system.text_files import MAX_RECORD_LENGTH, TextFile, too_long
from . import json_table, registry, text_column
from .field_text import MISSING, listed, text_of_fields, value_at
from .record import ReadOptions, Record
from .registry import FileFormat

_RECORDS_IN_A_BATCH = 1024
_CHARACTERS_IN_A_BATCH = 2**21
# A column is chosen by its size only if tables are this much of a corpus. Beside other text, a
# table without a column `text` is more often a catalogue or a program's settings.
_MOSTLY_TABLES = 0.9

Item = TypeVar("Item")


class Table(NamedTuple):
    text_columns: Sequence[str]
    batches: Iterator[list[Record]]  # From a pipe, a batch is what has arrived so far.


class RecordReader:
    """Reads the `files` of one corpus, as the flags in `config` say.

    `other_columns` maps further flags to the columns that they name, which every table must have.
    `limit` is the most characters in a row. `earlier_columns` are those that a resumed run has read
    so far. `columns_used` and `has_found_separator` tell the caller which flags have applied.
    """

    def __init__(
        self,
        files: Sequence[TextFile],
        config: CorpusConfig,
        *,
        usual_names: Sequence[str] = text_column.USUAL_NAMES,
        other_columns: dict[str, Sequence[str]] | None = None,
        earlier_columns: Sequence[str] = (),
        limit: int = MAX_RECORD_LENGTH,
    ) -> None:
        self.config = config
        self.columns_used: dict[str, None] = {}
        self.has_found_separator = False
        self._files = files
        self._earlier_columns = earlier_columns
        self._usual_names = usual_names
        self._other_columns = {"--group_by": config.group_by or (), **(other_columns or {})}
        other_fields = tuple(itertools.chain(*self._other_columns.values()))
        self.options = ReadOptions(config.encoding, config.text_field or (), other_fields, limit)
        plain_text = bool(config.plain_text)
        self._tables = [
            file
            for file in files
            if registry.format_by_suffix(file, plain_text=plain_text).is_table
        ]

    def format_of(self, file: TextFile) -> FileFormat:
        """Returns a file's format, and refuses flags for columns that it cannot have."""
        config = self.config
        # Where no suffix names a table, --text_field says that the files are tables all the same.
        must_be_table = bool(config.text_field) and not self._tables
        file_format = registry.format_of(
            file, config.encoding, plain_text=bool(config.plain_text), must_be_table=must_be_table
        )
        flags = [flag for flag, columns in self._other_columns.items() if columns]
        if must_be_table:
            flags.append("--text_field")
        if flags and not file_format.is_table:
            raise UserError(
                f"{flags[0]} names no column of {file}, which is {file_format.name}. Leave the flag"
                " out, or give a CSV, JSON or Parquet file."
            )
        return file_format

    def records(self, file: TextFile, file_format: FileFormat) -> Iterator[Record]:
        if file_format.is_table:
            return itertools.chain.from_iterable(self.table(file, file_format).batches)
        return file_format.read(file, self.options)

    def table(self, file: TextFile, file_format: FileFormat) -> Table:
        """Opens a table. Its first rows show which columns it has."""
        if file.is_unread_pipe and file_format is registry.JSON:
            batches = json_table.read_batches(file, self.options)
        else:
            batches = in_batches(file_format.read(file, self.options), _size_of)
        first_batch = next(batches, [])
        first_rows = [record.fields for record in first_batch if record.fields]
        columns = list(self.options.text_fields or ["text"])
        if first_rows:
            columns = self._text_columns(file, first_rows)
            self.columns_used.update(dict.fromkeys(columns))
            for flag, paths in self._other_columns.items():
                for path in paths:
                    text_column.require_column(first_rows, path, flag, str(file))

        def with_text() -> Iterator[list[Record]]:
            source = str(file)
            for batch in itertools.chain([first_batch], batches):
                yield [
                    self._with_text(record, columns, place_of(record, source, file_format))
                    for record in batch
                ]

        return Table(columns, with_text())

    def _text_columns(self, file: TextFile, first_rows: text_column.Rows) -> list[str]:
        """Applies the rules at the top of text_column.py."""
        source = str(file)
        if self.options.text_fields:
            return [
                text_column.require_column(first_rows, path, "--text_field", source)
                for path in self.options.text_fields
            ]
        column = text_column.column_with_usual_name(first_rows, self._usual_names, source)
        if column is None and not file.is_unread_pipe:
            column = self._largest_column
            if column is None or not text_column.has_column(first_rows, column, source):
                # Tables that the user has picked may each have a column of their own.
                column = self._largest_column_of([file]) if self.config.files else None
        if column is None:
            raise text_column.unclear_column(first_rows, source)
        return [column]

    @functools.cached_property
    def _largest_column(self) -> str | None:
        # Text that is added to a run's corpus must not change which of its columns is read.
        earlier = [name for name in self._earlier_columns if name.lower() not in self._usual_names]
        if len(earlier) == 1:
            return earlier[0]
        table_bytes = sum(file.size for file in self._tables)
        if table_bytes < _MOSTLY_TABLES * sum(file.size for file in self._files):
            return None
        return self._largest_column_of(self._tables or self._files)

    def _largest_column_of(self, files: Sequence[TextFile]) -> str | None:
        def records() -> Iterator[Record]:
            for file in files:
                try:
                    yield from self.format_of(file).read(file, self.options)
                except UserError:
                    if len(files) == 1:  # Among several, the file is named when it is read.
                        raise

        return text_column.column_with_most_characters(records())

    def _with_text(self, record: Record, columns: Sequence[str], place: str) -> Record:
        if record.fields is None:
            return record
        text, holds_ids = text_of_fields(record.fields, columns, place)
        is_required = text is None and not self.options.text_fields
        if is_required and value_at(record.fields, columns[0], place) is MISSING:
            raise UserError(
                f"{place} has no field {columns[0]!r}; it has {listed(record.fields)}. Name another"
                f" field with --text_field, or give --text_field={columns[0]!r} to treat such"
                " records as empty."
            )
        if text and len(text) > self.options.limit:
            raise too_long(place, self.options.limit)
        return Record(record.line, text, record.fields, record.source, holds_ids)


def place_of(record: Record, source: str, file_format: FileFormat) -> str:
    """Returns where a record is, for the start of a message: "Line 3 of posts.csv"."""
    return f"{'Row' if file_format.is_binary else 'Line'} {record.line} of {source}"


def in_batches(items: Iterable[Item], length_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yields lists of items that are bounded both in their number and in their characters."""
    batch = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += length_of(item)
        if len(batch) == _RECORDS_IN_A_BATCH or characters > _CHARACTERS_IN_A_BATCH:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _size_of(record: Record) -> int:
    if isinstance(record.source, str):
        return len(record.source)
    values = record.fields.values() if record.fields else ()
    return sum(len(value) for value in values if isinstance(value, str | list))

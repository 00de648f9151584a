"""Reads the input of `score` as rows: each is one text, with the cells that go with it.

By default a row is a line of plain text, a row of a table, or a file of a folder. The flags for
documents change that exactly as they do for training (documents.py).
"""

import contextlib
import dataclasses
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config.corpus_options import DEFAULT_SEPARATOR, CorpusConfig
from ..system import text_files
from ..system.console import log
from ..system.errors import UserError
from ..system.text_files import MAX_SCORED_LENGTH, TextFile
from .documents import Piece, group_key, read_documents
from .find_files import archive_members, find_files
from .readers import csv_layout, registry
from .readers.field_text import text_of_fields
from .readers.record import Record
from .readers.record_reader import RecordReader, in_batches, place_of
from .readers.registry import FileFormat
from .readers.text_column import USUAL_NAMES


class InputRow(NamedTuple):
    """One text to score. `text` is None for a null, an empty cell or an empty file."""

    text: str | None
    cells: Any  # A value for each column. For JSON, the record's source. Parquet has none.
    record: Record | None = None
    line_end: str = ""  # Only a line of plain text has one.
    context: str = ""
    group: tuple[str, ...] = ()  # Its values in the columns of --group_by, if rows are words.


@dataclasses.dataclass(frozen=True)
class ScoredInput:
    """The rows in batches. From a pipe, a batch is what has arrived so far."""

    batches: Iterator[list[InputRow]]
    unit: str  # What a row is: a line, a record, a document or a file.
    columns: Sequence[str] = ("text",)
    text_columns: Sequence[str] = ("text",)
    # If the rows are those of a table: its file, its format, and for CSV its separator.
    table: TextFile | None = None
    table_format: FileFormat | None = None
    separator: str = ","
    is_plain_utf8: bool = True

    def rows(self) -> Iterator[InputRow]:
        return itertools.chain.from_iterable(self.batches)


class InputOptions(NamedTuple):
    context_field: str | None = None
    # If the rows are words, the flags for documents group the rows, and do not join them.
    rows_are_words: bool = False
    allows_folder: bool = True
    limit: int = MAX_SCORED_LENGTH  # The most characters in a text.


@contextlib.contextmanager
def open_scored_input(
    name: str, config: CorpusConfig, options: InputOptions
) -> Iterator[ScoredInput]:
    """Opens a file, a folder, a zip archive, a pipe, or for `-` standard input."""
    if name != "-" and Path(name).is_dir() and options.allows_folder:
        yield _folder(_files_to_score(Path(name), config), name, config, options)
        return
    with text_files.open_input(name) as given:
        members = archive_members(given)
        if len(members) == 1:
            scored = _one_file(members[0], config, options)
            encoding = text_files.encoding_of(members[0].head(), config.encoding)
            yield dataclasses.replace(scored, is_plain_utf8=encoding == "utf-8")
        elif options.allows_folder:
            yield _folder(_without_binary(members, config), name, config, options)
        else:
            raise UserError(f"{given} holds {len(members)} files. Unpack it, and name one.")


def _reader(files: Sequence[TextFile], config: CorpusConfig, options: InputOptions) -> RecordReader:
    context_fields = [options.context_field] if options.context_field else []
    return RecordReader(
        files,
        config,
        usual_names=("word", *USUAL_NAMES) if options.rows_are_words else USUAL_NAMES,
        other_columns={"--context_field": context_fields},
        limit=options.limit,
    )


def _one_file(file: TextFile, config: CorpusConfig, options: InputOptions) -> ScoredInput:
    reader = _reader([file], config, options)
    file_format = reader.format_of(file)
    makes_documents = config.defines_documents and not options.rows_are_words
    if file_format.is_table and not makes_documents:
        return _table_rows(reader, file, file_format, options)
    if file_format is registry.PLAIN_TEXT and (options.rows_are_words or _is_lines(file, config)):
        return ScoredInput(_lines(file, config.encoding, options.limit), "line")
    file.make_rereadable()
    return _documents(reader, [file], options.limit, with_file_names=False)


def _is_lines(file: TextFile, config: CorpusConfig) -> bool:
    """Returns whether each line of a plain text is to get a row, even if it is blank."""
    if config.defines_documents:
        return config.documents == "lines" and not config.document_separator
    if file.pipe or config.document_separator == "":  # A pipe's lines are answered as they come.
        return True
    return DEFAULT_SEPARATOR not in text_files.decode_head(file.head(), config.encoding)


def _lines(file: TextFile, encoding: str | None, limit: int) -> Iterator[list[InputRow]]:
    def row_of(line: str) -> InputRow:
        text = line.rstrip("\r\n")
        return InputRow(text, [text], line_end=line[len(text) :])

    batches = text_files.batches_of_lines(text_files.read_text(file, encoding), str(file), limit)
    return ([row_of(line) for line in lines] for lines in batches)


def _table_rows(
    reader: RecordReader, file: TextFile, file_format: FileFormat, options: InputOptions
) -> ScoredInput:
    source = str(file)

    def row_of(record: Record) -> InputRow:
        """Returns a record's text, with the cells that its row of output keeps."""
        assert not isinstance(record.text, Iterator)
        text = " ".join(record.text.split()) if record.text and record.holds_ids else record.text
        row = InputRow(text, record.source, record)
        place = place_of(record, source, file_format)
        if options.context_field and record.fields:
            context = text_of_fields(record.fields, [options.context_field], place)[0] or ""
            if len(context) > options.limit:
                raise text_files.too_long(place, options.limit)
            row = row._replace(
                context=" ".join(context.split()) + " " if record.holds_ids else context
            )
        if reader.config.group_by and text:
            row = row._replace(group=group_key(record, reader.config.group_by, place))
        return row

    table = reader.table(file, file_format)
    batches = ([row_of(record) for record in batch] for batch in table.batches)
    scored = ScoredInput(batches, "record", (), table.text_columns, file, file_format)
    if file_format is not registry.CSV:
        return scored
    layout = csv_layout.find_layout(file, reader.options)
    separator = layout.separator.replace(csv_layout.NO_SEPARATOR, ",")
    columns = layout.columns if layout.header or layout.first_rows else ["text"]
    return dataclasses.replace(scored, columns=columns, separator=separator)


def _documents(
    reader: RecordReader, files: Sequence[TextFile], limit: int, *, with_file_names: bool
) -> ScoredInput:
    """Returns a row for each document. Its cells say where it came from, and then hold its text."""
    config = reader.config

    def rows() -> Iterator[tuple[dict[str, Any], InputRow]]:
        """Yields each document's cells by column, and its row."""
        for file in files:
            file_format = reader.format_of(file)
            pieces = read_documents(reader, file, file_format)
            for first, text in _whole_documents(pieces, str(file), limit):
                # A record without text keeps its row, but a blank between two boundaries has none.
                if text or not (config.defines_documents or file_format is registry.PLAIN_TEXT):
                    cells: dict[str, Any] = {}
                    if with_file_names:
                        cells["file"] = _printable_name(file)
                    cells["line"] = first.line
                    if config.group_by or not (file_format.is_table or with_file_names):
                        cells |= first.record.fields or {}
                    yield cells, InputRow(text or None, [*cells.values(), text], first.record)

    remaining = rows()
    first_rows = list(itertools.islice(remaining, 1))
    columns = [*first_rows[0][0], "text"] if first_rows else ["text"]
    all_rows = (row for _, row in itertools.chain(first_rows, remaining))
    return ScoredInput(in_batches(all_rows, _length_of), "document", columns)


def _whole_documents(
    pieces: Iterable[Piece], source: str, limit: int
) -> Iterator[tuple[Piece, str]]:
    """Yields each document's first piece, and its text without the last line end."""
    first = None
    text = io.StringIO(newline="")
    for piece in pieces:
        first = first or piece
        text.write(piece.text)
        if text.tell() > limit + len("\r\n"):
            raise text_files.too_long(f"The document on line {first.line} of {source}", limit)
        if piece.ends_document:
            whole = text.getvalue().removesuffix("\n").removesuffix("\r")
            if first.record.holds_ids:
                whole = " ".join(whole.split())
            yield first, whole if whole.strip() else ""
            first = None
            text = io.StringIO(newline="")


def _length_of(row: InputRow) -> int:
    return len(row.text or "")


def _printable_name(file: TextFile) -> str:
    return os.fsencode(file.name).decode(errors="backslashreplace")


# Folders.


def _files_to_score(folder: Path, config: CorpusConfig) -> list[TextFile]:
    files, skipped = find_files(folder, ["*"], plain_text=bool(config.plain_text))
    for entry in skipped:
        log.info(f"Left out {entry.file}, which is {entry.reason}")
    return _without_binary(files, config)


def _without_binary(files: Sequence[TextFile], config: CorpusConfig) -> list[TextFile]:
    kept = []
    for file in files:
        is_known = registry.format_by_suffix(file).is_binary
        if not is_known and text_files.is_binary(file.head(), config.encoding):
            log.info(f"Left out {file}, which is in a binary format")
        else:
            kept.append(file)
    return kept


def _folder(
    files: Sequence[TextFile], name: str, config: CorpusConfig, options: InputOptions
) -> ScoredInput:
    if options.context_field or options.rows_are_words:
        flag = "--context_field" if options.context_field else "--word_rows"
        raise UserError(f"{flag} needs one file, and {name} has several. Name one of them.")
    if not config.defines_documents:
        files = _without_tables(files, name, config)
    if not files:
        raise UserError(f"{name} has no text files. Check --input.")
    if config.defines_documents and config.documents != "files":
        reader = _reader(files, config, options)
        return _documents(reader, files, options.limit, with_file_names=True)

    reader = _reader(files, dataclasses.replace(config, documents="files"), options)

    def row_of(file: TextFile) -> InputRow:
        pieces = read_documents(reader, file, reader.format_of(file))
        for first, text in _whole_documents(pieces, str(file), options.limit):
            return InputRow(text or None, [_printable_name(file)], first.record)
        return InputRow(None, [_printable_name(file)])

    return ScoredInput(in_batches(map(row_of, files), _length_of), "file", ["file"], ())


def _without_tables(files: Sequence[TextFile], name: str, config: CorpusConfig) -> list[TextFile]:
    """A table may be one text or many, so it is read only if a flag says which."""
    how = "Name one file, or give --documents=files to score the text of each as a whole."
    if config.text_field:
        raise UserError(f"The files of {name} are read whole, so --text_field cannot apply. {how}")
    plain_text = bool(config.plain_text)
    texts: list[TextFile] = []
    tables: list[TextFile] = []
    for file in files:
        is_table = registry.format_by_suffix(file, plain_text=plain_text).is_table
        (tables if is_table else texts).append(file)
    if sum(file.size for file in tables) > sum(file.size for file in texts):
        raise UserError(
            f"{name} is mostly CSV, JSON or Parquet files, such as {tables[0].name}. {how} With"
            " --plain_text, each is scored as it stands."
        )
    for file in tables:
        log.info(f"Left out {file}, which is a CSV, JSON or Parquet file")
    return texts

"""A file or a pipe as records: lines of plain text, or rows of CSV, JSON or Parquet."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from . import csv_rows, files
from .fields import choose_fields, find_name, require_fields, text_of
from .files import MAX_RECORD_LENGTH, MAX_SCORED_LENGTH, TextFile

TABLE_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
# A spreadsheet would compute such a cell, so `score` writes an apostrophe before it.
FORMULA = re.compile(r"'*(?![-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*\Z)([\t\r]|\s*[-+=@])")

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE, _PARQUET_ROWS = 1024, 2**22, 256
_JSON_START = re.compile(r'(\s*null\s*\n)*\s*(\[\s*)?\{\s*"')
_NAMES_TEXT = re.compile(
    r'(\s*null\s*\n)*\s*(\[\s*)?\{(.*,|[^}]*,)?\s*"(text|messages)"\s*:'
    r'|(?=[^\r\n]*[,;\t])([^\s,;]*( [^\s,;]+)*[,;\t])*(?<! )"?text"?([,;\t](?! )|\r|\n)',
    re.IGNORECASE,
)
_NEXT_VALUE = re.compile(r"[^\s,]")


class Record(NamedTuple):
    """`text` is None for a null or an empty cell. Only a line of plain text has a `line_end`.

    `cells` are the user's own: CSV's list, JSON's source and keys, or a file's name.
    """

    text: str | None
    line_end: str = ""
    cells: Any = None
    context: str = ""


@dataclasses.dataclass
class Table:
    """`arrivals` are the records in order, as many at a time as can be had without waiting.

    `format` is text, csv, json, parquet or files. The text is that of `fields`.
    """

    arrivals: Iterator[list[Record]]
    format: str = "text"
    fields: Sequence[str] = ("text",)
    columns: Sequence[str] = ("text",)
    separator: str = ","
    parquet: Any = None
    has_mark: bool = False  # Excel takes CSV for UTF-8 only after a byte-order mark.

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.arrivals)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the user wants files read."""

    encoding: str | None = None
    text_field: Sequence[str] = ()
    plain_text: bool | None = False
    context_field: str | None = None

    def __post_init__(self) -> None:
        if self.plain_text and self.text_field:
            raise UserError("Give only one of --text_field and --plain_text.")

    def is_table(self, file: TextFile) -> bool:
        format = TABLE_SUFFIXES.get(file.suffix)
        return format == "parquet" or (not self.plain_text and bool(format or self.text_field))

    def documents(
        self, file: TextFile, left_out: collections.Counter[str] | None = None
    ) -> Iterator[Iterable[str]]:
        """A plain file, or each row that has text, in pieces. Counts the rest in `left_out`."""
        if not (format := self._format(file)):
            yield files.pieces(file, self.encoding)
            return
        table, read = format(file, MAX_RECORD_LENGTH), 0
        for record in table:
            if record.text:
                read += len(record.text.encode())
                yield (record.text,)
        if left_out is not None:
            sizes: Iterable[int] = map(len, file.blocks())
            if whole := table.parquet and table.parquet.metadata:
                sizes = (whole.row_group(n).total_byte_size for n in range(whole.num_row_groups))
            reason = f"what tables hold besides {', '.join(map(repr, table.fields))}"
            left_out[reason] += max(0, sum(sizes) - read)

    @contextlib.contextmanager
    def records(self, name: str, limit: int = MAX_SCORED_LENGTH) -> Iterator[Table]:
        """Of a file, a pipe, or `-` for standard input. `limit` is in characters."""
        with files.opened(name) as file:
            table = (self._format(file) or self._lines)(file, limit)
            table.has_mark = files.encoding_of(file.head(), "utf-8") != "utf-8"
            yield table

    def _format(self, file: TextFile) -> Callable[[TextFile, int], Table] | None:
        """What reads the file, if it is a table."""
        head, format = file.head(), TABLE_SUFFIXES.get(file.suffix)
        if format == "parquet" or head.startswith(files.PARQUET_START):
            return self._parquet
        start = files.start_of_text(head, self.encoding)
        if not self.is_table(file):
            if self.plain_text or not _NAMES_TEXT.match(start):
                return None
            if not isinstance(file, files.Pipe):  # Which can have no suffix.
                raise UserError(
                    f"{file} starts like a table, but has no table's suffix. Read its column of"
                    " text, as with --text_field=text, or all of it with --plain_text."
                )
        is_json = format == "json" or (not format and _JSON_START.match(start))
        return self._json if is_json else self._csv

    def _lines(self, file: TextFile, limit: int) -> Table:
        if self.context_field:
            raise UserError(f"--context_field names no column of {file}, which is plain text.")

        def record(line: str) -> Record:
            text = line.rstrip("\r\n")
            return Record(text, line[len(text) :])

        groups = files.split_lines(files.pieces(file, self.encoding), str(file), limit)
        return Table(list(map(record, lines)) for lines in groups)

    def _fields(self, columns: Sequence[str], sample: Sequence[Any], name: str) -> Sequence[str]:
        fields = self.text_field or choose_fields(columns, sample, name)
        require_fields(fields, "--text_field", columns, sample, name)
        if self.context_field:
            require_fields([self.context_field], "--context_field", columns, sample, name)
        return fields

    def _record(
        self, values: Any, fields: Sequence[str], cells: Any, place: str, limit: int
    ) -> Record:
        text = text_of(values, fields, place)
        context = self.context_field and text_of(values, [self.context_field], place, needed=False)
        if max(len(text or ""), len(context or "")) > limit:
            raise files.too_long(place, limit)
        return Record(text, "", cells, context or "")

    def _csv(self, file: TextFile, limit: int) -> Table:
        name, lines = str(file), functools.partial(files.lines, file.stored(), self.encoding, limit)
        layout = csv_rows.find_layout(lines, self.text_field, name)
        columns = layout.header or [str(number + 1) for number in range(layout.width)]
        if is_scored := csv_rows.has_scores(columns):
            columns = list(map(_unguarded, columns))
        if not layout.header and not layout.sample:
            return Table(iter([]), "csv")
        sample = [dict(zip(columns, row, strict=False)) for row in layout.sample]
        fields = [find_name(columns, f, name) or f for f in self._fields(columns, sample, name)]
        context = [find_name(columns, self.context_field, name)] if self.context_field else []
        places = {column: columns.index(column) for column in [*fields, *context]}

        def record(line: int, cells: list[str]) -> Record:
            cells = list(map(_unguarded, cells)) if is_scored else cells
            values = {
                column: cells[n].replace("\r\n", "\n").replace("\r", "\n") or None
                for column, n in places.items()
            }
            return self._record(values, fields, cells, f"Line {line} of {name}", limit)

        rows = csv_rows.rows(lines(), layout, max(places[field] for field in fields) + 1, name)
        separator = layout.separator.replace(csv_rows.NO_SEPARATOR, ",")
        return Table(in_groups(itertools.starmap(record, rows)), "csv", fields, columns, separator)

    def _json(self, file: TextFile, limit: int) -> Table:
        name, first, length = str(file), [], 0
        arrivals = _json_values(files.pieces(file, self.encoding), name, limit)
        enough = 1 if isinstance(file, files.Pipe) else _ROWS_AT_ONCE  # Its sender may be waiting.
        sample: list[dict[str, Any]] = []
        for values in arrivals:
            first += values
            sample += [value for _, value, _ in values if value]
            length += sum(len(source) for _, _, source in values)
            if len(sample) >= enough or length > _CHARACTERS_AT_ONCE:
                break
        columns = list(dict.fromkeys(key for value in sample for key in value))
        fields = self._fields(columns, sample, name) if sample else self.text_field or ["text"]

        def record(line: int, value: dict[str, Any] | None, source: str) -> Record:
            cells = (source, value.keys()) if value is not None else None
            return self._record(value, fields, cells, f"Line {line} of {name}", limit)

        groups = filter(None, itertools.chain([first], arrivals))
        return Table((list(itertools.starmap(record, g)) for g in groups), "json", fields, columns)

    def _parquet(self, file: TextFile, limit: int) -> Table:
        name, arrow = str(file), pyarrow()

        def rows(columns: list[str]) -> Iterator[dict[str, Any]]:
            with files.naming_damage(name, "Parquet"):
                for batch in table.iter_batches(_PARQUET_ROWS, columns=columns):
                    yield from batch.to_pylist()

        def holding(*paths: str | None) -> list[str]:
            starts = {s.casefold() for path in paths if path for s in (path, path.split(".")[0])}
            return [column for column in names if column.strip().casefold() in starts]

        with files.naming_damage(name, "Parquet"):
            table = arrow.parquet.ParquetFile(file.seekable(), buffer_size=2**20)
            schema, names = table.schema_arrow, table.schema_arrow.names
        texts = [column.name for column in schema if "string" in str(column.type)]
        sample = list(itertools.islice(rows(texts), _PARQUET_ROWS))
        fields = self._fields(names, sample, name)
        records = (
            self._record(row, fields, None, f"Row {number} of {name}", limit)
            for number, row in enumerate(rows(holding(*fields, self.context_field)), 1)
        )
        return Table(in_groups(records), "parquet", fields, names, parquet=table)


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def in_groups(records: Iterator[Record]) -> Iterator[list[Record]]:
    group, length = [], 0
    for record in records:
        group.append(record)
        length += len(record.text or "") + len(record.context)
        if len(group) == _ROWS_AT_ONCE or length > _CHARACTERS_AT_ONCE:
            yield group
            group, length = [], 0
    if group:
        yield group


def _json_values(
    pieces: Iterator[str], name: str, limit: int
) -> Iterator[list[tuple[int, dict[str, Any] | None, str]]]:
    """The line, the object and the source of each record, of JSON Lines or of one array."""
    parse = json.JSONDecoder().raw_decode
    text, line, tried, brackets, count = "", 1, 0, "", 0
    for piece in itertools.chain(pieces, [""]):
        text += piece
        if piece and MAX_SCORED_LENGTH < len(text) < min(2 * tried, limit):
            continue  # Parsing a long record anew after each piece would take quadratic time.
        found, end = [], 0
        while next_value := _NEXT_VALUE.search(text, end):
            start = next_value.start()
            line, end = line + text.count("\n", end, start), start
            if brackets + text[start] == ("[]" if count or brackets else "["):
                brackets, end = brackets + text[start], start + 1
                continue
            try:
                value, end = parse(text, start)
            except json.JSONDecodeError as error:
                if piece and (error.msg.startswith("Unterm") or len(text) - error.pos < 10):
                    break  # The rest is yet to come.
                raise _not_a_record(line, name, f" ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError):
                raise _not_a_record(line, name) from None
            source = text[start:end]
            if isinstance(value, str):
                value, source = {"text": value}, f'{{"text": {source}}}'
            if not isinstance(value, dict | None) or brackets == "[]":
                raise _not_a_record(line, name)
            found.append((line, value, source))
            line, count = line + source.count("\n"), count + 1
        text = text[end:]
        if (tried := len(text)) > limit:
            raise files.too_long(f"The record on line {line} of {name}", limit)
        yield found
    if brackets == "[":
        raise UserError(f"{name} ends inside its JSON array. Copy or download it again.")


def _not_a_record(line: int, name: str, reason: str = "") -> UserError:
    return UserError(
        f"Line {line} of {name} is not a JSON object{reason}. Give one object a line, or one array"
        " of objects. Or read the file as it stands, with --plain_text."
    )


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet needs the pyarrow package: pip install pyarrow") from None
    return pyarrow

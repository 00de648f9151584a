"""The records of plain lines, CSV, JSON Lines and Parquet."""

import contextlib
import csv
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import UserError
from .columns import NO_SEPARATOR, CsvLayout, named_column, text_column
from .decoding import PARQUET_START, TextFile, reading, too_long, warn_once

SAMPLE_ROWS = 200
_ROWS_AT_ONCE = 1024


class Record(NamedTuple):
    """A line or a row. `text` is None for a null or an empty cell.

    Only a line of plain text has a `line_end`. `cells` is a table's row, or the object in JSON.
    """

    text: str | None
    line_end: str = ""
    cells: Any = None


@dataclasses.dataclass(frozen=True)
class RecordSource:
    """`arrivals` are the records in order, as many at a time as can be had without waiting.

    `format` is text, csv, jsonl or parquet, and `field` is the one of `columns` that has the text.
    """

    arrivals: Iterator[list[Record]]
    format: str = "text"
    columns: Sequence[str] = ()
    field: str = ""
    delimiter: str = ","
    has_header: bool = True
    schema: Any = None

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.arrivals)


def plain_records(arrivals: Iterable[list[str]]) -> RecordSource:
    def record(line: str) -> Record:
        text = line.rstrip("\r\n")
        return Record(text, line[len(text) :])

    return RecordSource(list(map(record, lines)) for lines in arrivals)


def json_records(arrivals: Iterator[list[str]], name: str, field: str | None) -> RecordSource:
    numbers = itertools.count(1)
    parsed = (
        [(n, _json_object(line, n, name)) for line, n in zip(lines, numbers) if line.strip()]  # noqa: B905
        for lines in arrivals
    )
    first: list[tuple[int, dict[str, Any] | None]] = []
    for objects in parsed:
        first += objects
        if any(cells for _, cells in objects):
            break
    sample = [cells for _, cells in first if cells][:SAMPLE_ROWS]
    columns = list(dict.fromkeys(key for cells in sample for key in cells))
    rows = [list(map(cells.get, columns)) for cells in sample]
    chosen = columns[text_column(columns, rows, field, name)] if sample else field or "text"

    def record(number: int, cells: dict[str, Any] | None) -> Record:
        if cells is None:
            return Record(None)
        place, key = f"Line {number} of {name}", chosen
        if key not in cells:
            keys = list(cells)
            if (column := named_column(keys, key, place)) is None:
                others = ", ".join(map(repr, keys[:30])) or "none"
                raise UserError(
                    f"{place} has no field {key!r}, but {others}."
                    " Give it one, which may be null, or name another field with --text_field."
                )
            key = keys[column]
        return Record(_checked(cells[key], place, key), cells=cells)

    records = (list(itertools.starmap(record, group)) for group in itertools.chain([first], parsed))
    return RecordSource(filter(None, records), "jsonl", columns, chosen)


def _json_object(line: str, number: int, name: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(line), dict | None):
            return value
    start = line.strip()
    fix = "`jq -c '.[]'` turns an array into that" if start[0] == "[" else "Mend or remove the line"
    fix = "`jq -c .` turns indented objects into that" if start == "{" else fix
    raise UserError(
        f"Line {number} of {name} is not a JSON object. JSON Lines has one a line. {fix}."
    )


def _checked(text: Any, place: str, field: str) -> str | None:
    if not isinstance(text, str | None):
        raise UserError(
            f"{place} has no text in {field!r}, but a value of type {type(text).__name__}. Name"
            " the field of text with --text_field."
        )
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UserError(f"{place} has half a character, {half}. Mend or remove it.") from None
    return text


def csv_records(
    lines: Callable[[], Iterator[str]], layout: CsvLayout, name: str, field: str | None, limit: int
) -> RecordSource:
    """Each call of `lines` reads the file from its start."""
    if layout.separator in ("\t", NO_SEPARATOR) and not _quotes_hold(lines(), layout):
        layout = dataclasses.replace(layout, quoted=False)  # As many programs write TSV.
    column = text_column(layout.columns, layout.sample, field, name)

    def records() -> Iterator[Record]:
        for number, cells in enumerate(_csv_rows(lines(), layout, name), start=1):
            if len(cells[column]) > limit:
                raise too_long(f"Row {number} of {name}", limit)
            text = cells[column].replace("\r\n", "\n").replace("\r", "\n")
            yield Record(text or None, cells=cells)

    separator = layout.separator.replace(NO_SEPARATOR, ",")
    columns, has_header = layout.columns, bool(layout.header)
    return RecordSource(_groups(records()), "csv", columns, columns[column], separator, has_header)


def _csv_rows(lines: Iterator[str], layout: CsvLayout, name: str) -> Iterator[list[str]]:
    reader, width = layout.reader(lines), layout.width
    end, warned = 0, False

    def fault(problem: str) -> UserError:
        return UserError(
            f"The row on line {layout.skipped_lines + end + 1} of {name} {problem}. Put quotes"
            " around a cell that holds a separator, a quote or a line end, and double each quote"
            " in it."
        )

    try:
        for row in reader:
            if any(map(str.strip, row[width:])):
                raise fault(f"has {len(row)} cells, but the table has {width} columns")
            if len(row) < width and any(map(str.strip, row)) and not warned:
                warned = True  # Some programs leave out empty last cells, so this may be right.
                warn_once(
                    f"Line {layout.skipped_lines + end + 1} of {name} has only {len(row)} of"
                    f" {width} cells, and the rest are taken as empty. If it is part of the row"
                    " before it, put quotes around the cell that holds the line end."
                )
            end = reader.line_num
            cells = row[:width] + [""] * (width - len(row))
            # In a table of one column, "" is how an empty cell is written.
            blank = not any(map(str.strip, row)) and (width > 1 or row != [""])
            if not blank and (width == 1 or cells != layout.header):  # Joined files repeat it.
                yield cells
    except csv.Error as error:
        raise fault(f"is not valid CSV ({error})") from None


def _quotes_hold(lines: Iterator[str], layout: CsvLayout) -> bool:
    """Whether quotes enclose cells in all of the file. If not, they are part of the text."""
    tabs = layout.width - 1
    try:
        for row in layout.reader(lines):
            # A quote that opens one row's text and another's that closes it: whole rows in a cell.
            if tabs and any("\n" in cell and cell.count("\t") >= tabs for cell in row):
                return any(line.count("\t") != tabs for line in "\t".join(row).splitlines())
    except csv.Error:
        return False
    return True


def _groups(records: Iterator[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    length = 0
    for record in records:
        group.append(record)
        length += len(record.text or "")
        if len(group) == _ROWS_AT_ONCE or length > 2**20:
            yield group
            group, length = [], 0
    if group:
        yield group


def pyarrow_modules() -> tuple[Any, Any]:
    """pyarrow and pyarrow.parquet."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet needs the pyarrow package: pip install pyarrow") from None
    return pyarrow, pyarrow.parquet


def parquet_records(
    file: TextFile, field: str | None, limit: int, *, with_cells: bool
) -> RecordSource:
    name, (arrow, parquet) = str(file), pyarrow_modules()
    with reading(name, "Parquet"):
        table = parquet.ParquetFile(_seekable(file), buffer_size=2**20)
        schema = table.schema_arrow
        sample: list[Any] = []
        if named_column(schema.names, field or "text", name) is None:
            for batch in itertools.islice(table.iter_batches(SAMPLE_ROWS), 1):
                sample = _rows(batch, arrow)
    chosen = schema.names[column := text_column(schema.names, sample, field, name)]

    def records() -> Iterator[Record]:
        with reading(name, "Parquet"):
            batches = table.iter_batches(SAMPLE_ROWS, columns=None if with_cells else [chosen])
            rows = (row for batch in batches for row in _rows(batch, arrow))
            for number, row in enumerate(rows, start=1):
                place = f"Row {number} of {name}"
                text = _checked(row[column if with_cells else 0], place, chosen)
                if len(text or "") > limit:
                    raise too_long(place, limit)
                yield Record(text, cells=row)

    return RecordSource(_groups(records()), "parquet", schema.names, chosen, schema=schema)


def _rows(batch: Any, arrow: Any) -> list[list[Any]]:
    """Times stay Arrow's scalars, as Python's own types have no nanoseconds."""
    columns = (list(c) if arrow.types.is_temporal(c.type) else c.to_pylist() for c in batch.columns)
    return list(map(list, zip(*columns, strict=True)))


def _seekable(file: TextFile) -> Any:
    """Parquet is read from its end, so a packed one is unpacked into a temporary file."""
    with file.path.open("rb") as opened:
        if opened.read(len(PARQUET_START)) == PARQUET_START:
            return str(file.path)
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    copy.writelines(file.blocks())
    return copy

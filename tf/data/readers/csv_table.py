"""CSV and its kin: each row is a record. csv_layout.py finds the separator and the header."""

import collections
import csv
from collections.abc import Iterator, Sequence
from typing import Any

from ...system.errors import UserError
from ...system.text_files import TextFile
from .csv_header import is_number_or_code
from .csv_layout import CsvLayout, csv_lines, find_layout
from .record import BadCell, ReadOptions, Record
from .score_columns import has_score_columns, unguard_formula

_HOW_TO_QUOTE = (
    "Put quotes around a cell that holds a separator, a quote or a line end, and double each quote"
    " in it."
)


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    """Yields each row. Its `source` is the list of its cells, and an empty cell's field is None."""
    layout = find_layout(file, options)
    columns = layout.columns
    was_scored = has_score_columns(columns)
    ambiguous = {
        name: BadCell(f"has {count} columns named {name!r}. Rename all but one.")
        for name, count in collections.Counter(columns).items()
        if count > 1
    }
    for line, cells in _rows(csv_lines(file, options), layout, str(file)):
        if was_scored:
            cells = [unguard_formula(cell) for cell in cells]
        yield Record(line, fields=_fields(columns, cells) | ambiguous, source=cells)


def _fields(columns: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    # A line end within a cell is that of the system which saved the file.
    values: list[Any] = [
        cell.replace("\r\n", "\n").replace("\r", "\n") if "\r" in cell else cell or None
        for cell in cells
    ]
    if len(cells) < len(columns):
        problem = f"has only {len(cells)} of {len(columns)} cells. {_HOW_TO_QUOTE}"
        values += [BadCell(problem)] * (len(columns) - len(cells))
    return dict(zip(columns, values, strict=True))


def _rows(lines: Iterator[str], layout: CsvLayout, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row of data with its line. A row may leave out empty cells at its end."""
    header = _as_names(layout.header)
    previous: tuple[int, list[str]] | None = None
    for line, row in _numbered_rows(lines, layout, source):
        is_empty_cell = layout.width == 1 and row == [""]  # It is written as "".
        if not (any(map(str.strip, row)) or is_empty_cell):
            continue
        if any(map(str.strip, row[layout.width :])):
            raise _bad_row(line, source, f"has {len(row)} cells, but the table has {layout.width}")
        if previous and _are_halves_of_one_row(previous[1], row, layout):
            problem = f"has only {len(previous[1])} of {layout.width} cells"
            raise _bad_row(previous[0], source, problem)
        previous = (line, row)
        repeats_header = layout.width > 1 and _as_names(row) == header  # Files were joined.
        if not repeats_header:
            yield line, row[: layout.width]


def _numbered_rows(
    lines: Iterator[str], layout: CsvLayout, source: str
) -> Iterator[tuple[int, list[str]]]:
    reader = layout.reader(lines)
    line = layout.skipped_lines + 1
    try:
        for row in reader:
            yield line, row
            line = layout.skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise _bad_row(line, source, f"is not valid CSV ({error})") from None


def _are_halves_of_one_row(first: list[str], second: list[str], layout: CsvLayout) -> bool:
    """Returns whether a line end outside quotes seems to have cut one row into these two."""
    if len(first) >= layout.named_width or len(first) + len(second) - 1 > layout.width:
        return False
    if is_number_or_code(first[0]):  # Rows start with an id, so a second half would not.
        return not is_number_or_code(second[0])
    return not layout.rows_are_often_short


def _as_names(row: Sequence[str]) -> list[str]:
    return [cell[:256].strip('\ufeff" \t').casefold() for cell in row]


def _bad_row(line: int, source: str, problem: str) -> UserError:
    return UserError(f"The row on line {line} of {source} {problem}. {_HOW_TO_QUOTE}")

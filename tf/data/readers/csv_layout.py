"""Finds how a CSV file is laid out: its separator, where its data starts, and how it quotes.

The first rows are parsed with each possible separator, and the most regular table wins.
"""

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...system.errors import UserError
from ...system.text_files import MAX_RECORD_LENGTH, TextFile, read_lines
from .csv_header import find_header, has_names, starts_with_data
from .field_text import listed
from .record import ReadOptions
from .score_columns import has_score_columns, unguard_formula

NO_SEPARATOR = "\x1f"  # For a table of one column, whose commas are part of the text.

_SEPARATORS = (NO_SEPARATOR, ",", "\t", ";", "|")
_STATED_SEPARATOR = re.compile(r'"?sep=([^"\s]|\t)"?[,;\t]*\s*', re.IGNORECASE)  # Excel reads it.
_SAMPLE_ROWS = 300
_SAMPLE_CHARACTERS = 2**22


@dataclasses.dataclass(frozen=True)
class CsvLayout:
    """The data starts after `skipped_lines`, and `first_rows` are its first rows."""

    separator: str
    width: int
    first_rows: list[list[str]]
    skipped_lines: int
    header: Sequence[str] = ()
    has_space_after_separator: bool = False
    has_quotes: bool = True

    @property
    def columns(self) -> list[str]:
        """The names of the columns. Without a header they are 1, 2, 3 and so on."""
        if has_score_columns(self.header):
            return [unguard_formula(name) for name in self.header]
        return list(self.header) or [str(number + 1) for number in range(self.width)]

    @functools.cached_property
    def named_width(self) -> int:
        """The width without any last columns that the header leaves unnamed."""
        named = [number + 1 for number, name in enumerate(self.header) if name]
        return max(named, default=self.width)

    @functools.cached_property
    def rows_are_often_short(self) -> bool:
        short_rows = sum(len(row) < self.named_width for row in self.first_rows)
        return short_rows > len(self.first_rows) / 2

    def reader(self, lines: Iterable[str]) -> Any:
        """Returns a `csv.reader` of the data in the file's `lines`."""
        return csv.reader(
            itertools.islice(lines, self.skipped_lines, None),
            delimiter=self.separator,
            skipinitialspace=self.has_space_after_separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            strict=True,
        )


class _Merit(NamedTuple):
    """How good a table a separator gives. Earlier fields outweigh later ones."""

    is_plausible: bool
    has_text_column: bool = False
    regularity: float = 0  # About the fraction of rows that have the usual width.
    has_header: bool = False
    width: int = 0
    row_count: int = 0
    filled_cells: int = 0


class _Sample(NamedTuple):
    rows: list[list[str]]  # Those that are not empty, with their cells stripped.
    end_lines: list[int]  # The number of each row's last line.
    rows_after_gap: set[int]  # The indices of the rows that follow an empty one.


def csv_lines(file: TextFile, options: ReadOptions) -> Iterator[str]:
    """Yields the lines of a file. For CSV a lone CR ends a line too."""
    for line in read_lines(file, options.encoding, limit=options.limit):
        if line.find("\r", 0, -2) >= 0:
            yield from io.StringIO(line, newline="")
        else:
            yield line


def find_layout(file: TextFile, options: ReadOptions) -> CsvLayout:
    """Returns the layout of a file, or asks the user if its first row may or may not be data."""
    file.make_rereadable()
    csv.field_size_limit(MAX_RECORD_LENGTH)
    lines = _first_lines(csv_lines(file, options))
    stated = _STATED_SEPARATOR.fullmatch(lines[0]) if lines else None
    separators = [stated[1]] if stated else _SEPARATORS
    skipped_lines = 1 if stated else 0
    layouts = [
        _try_separator(separator, lines, skipped_lines, options.text_fields)
        for separator in separators
    ]
    _, layout = max(layouts, key=lambda pair: pair[0])

    is_settled = layout.header or options.text_fields or not layout.first_rows
    if not (is_settled or starts_with_data(layout.first_rows)):
        raise UserError(
            f"The first row of {file} could be a header or a record:"
            f" {listed(layout.first_rows[0])}. If it is a header, name the column of text, as in"
            " --text_field=NAME. If not, give that column's number, as in --text_field=1."
        )
    # Between tabs or bars, many programs quote nothing.
    if layout.separator not in ",;" and not _quotes_enclose_cells(csv_lines(file, options), layout):
        return dataclasses.replace(layout, has_quotes=False)
    return layout


def _first_lines(lines: Iterator[str]) -> list[str]:
    """Returns whole lines, enough for `_SAMPLE_ROWS` rows even if their cells have line ends."""
    sample = []
    length = 0
    row_count = 0
    in_quotes = False
    for line in lines:
        sample.append(line)
        length += len(line)
        in_quotes ^= line.count('"') % 2 == 1
        row_count += not in_quotes
        # A quote that is never closed must not make the sample as long as the file.
        most_characters = _SAMPLE_CHARACTERS * (4 if in_quotes or row_count < 3 else 1)
        if row_count >= _SAMPLE_ROWS or length > most_characters:
            break
    return sample


def _parse_sample(lines: Sequence[str], skipped_lines: int, separator: str) -> _Sample:
    reader = csv.reader(lines[skipped_lines:], delimiter=separator, skipinitialspace=True)
    sample = _Sample([], [], set())
    with contextlib.suppress(csv.Error):  # Reading the table will name the line.
        for row in itertools.islice(reader, _SAMPLE_ROWS):
            cells = [cell.strip() for cell in row]
            if any(cells):
                sample.rows.append(cells)
                sample.end_lines.append(skipped_lines + reader.line_num)
            else:
                sample.rows_after_gap.add(len(sample.rows))
    return sample


def _try_separator(
    separator: str, lines: Sequence[str], skipped_lines: int, text_fields: Sequence[str]
) -> tuple[_Merit, CsvLayout]:
    rows, end_lines, rows_after_gap = _parse_sample(lines, skipped_lines, separator)
    widths = collections.Counter(map(len, rows))
    usual_width = max(widths, key=lambda width: (widths[width], width), default=1)

    header_index = find_header(rows, rows_after_gap, usual_width, text_fields)
    if header_index is None:
        layout = CsvLayout(separator, usual_width, rows, skipped_lines)
    else:
        header = rows[header_index]
        header_line = end_lines[header_index]
        is_spaced = lines[header_line - 1].count(f"{separator} ") == len(header) - 1 > 0
        data = rows[header_index + 1 :]
        layout = CsvLayout(separator, len(header), data, header_line, header, is_spaced)

    has_text_column = has_names(layout.header, text_fields or ["text"])
    if separator == NO_SEPARATOR:  # Any file is one column, so that counts as half regular.
        return _Merit(True, has_text_column, 0.5, bool(layout.header)), layout
    is_prose = _is_punctuation(separator, lines) and not has_text_column and header_index != 0
    if layout.width == 1 or is_prose:
        return _Merit(False), layout
    regularity = _regularity(layout)
    width = layout.width if regularity > 0.5 else 0
    filled_cells = sum(map(bool, itertools.chain(*rows)))
    has_header = bool(layout.header)
    merit = _Merit(True, has_text_column, regularity, has_header, width, len(rows), filled_cells)
    return merit, layout


def _regularity(layout: CsvLayout) -> float:
    has_usual_width = [len(row) == layout.width for row in layout.first_rows]
    fraction = round(statistics.fmean(has_usual_width or [0]), 1)
    # Under a header, even rows that leave out their last cells are better than one column.
    return max(fraction, 0.6) if layout.header else fraction


def _is_punctuation(separator: str, lines: Sequence[str]) -> bool:
    """Returns whether a space follows most rows' first comma or semicolon, as in a sentence."""
    if separator not in ",;":
        return False
    following = ""
    with contextlib.suppress(csv.Error):
        for row in itertools.islice(csv.reader(lines, delimiter=separator), _SAMPLE_ROWS):
            following += row[1][:1] if len(row) > 1 else ""
    return following.count(" ") > len(following) / 2


def _quotes_enclose_cells(lines: Iterator[str], layout: CsvLayout) -> bool:
    """Returns whether the quotes of the whole file are CSV's. If not, they are part of the text."""
    separator = layout.separator
    separators_in_a_row = layout.width - 1
    try:
        for row in layout.reader(lines):
            # A quote that opens one row's text and another that closes a later row's text would
            # put whole rows into one cell.
            if separators_in_a_row and any(
                "\n" in cell and cell.count(separator) >= separators_in_a_row for cell in row
            ):
                row_lines = separator.join(row).splitlines()
                return any(line.count(separator) != separators_in_a_row for line in row_lines)
    except csv.Error:
        return False
    return True

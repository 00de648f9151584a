"""The separator, the header and the rows of a CSV file. No data cell becomes a header."""

import collections
import contextlib
import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..errors import UserError
from .files import MAX_RECORD_LENGTH

NO_SEPARATOR = "\x1f"  # For a table of one column, whose commas are text.
SCORE_COLUMN = re.compile(r"(log_prob|surprisal|perplexity|per_token|pieces|per_word)(_\d+)?")

_SAMPLE_LINES, _SAMPLE_CHARACTERS, _TITLE_ROWS = 1000, 2**18, 20
_STATED_SEPARATOR = re.compile(r'"?sep=([^"\s]|\t)"?[,;\t]*\s*', re.IGNORECASE)
_NO_VALUE = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "#N/A", "-", "?"}
_USUAL_NAME = re.compile(
    r"([A-Z]\w* (?=[A-Z])|\w+_)?(?i:(id|date|time|timestamp|name|user|author|speaker|label|title"
    r"|text|body|content|message|review|comment|sentence|word|prompt|question|answer)s?)"
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """`sample` has the first rows of data, which starts after `skipped_lines`."""

    separator: str
    width: int
    sample: list[list[str]]
    header: Sequence[str] = ()
    skipped_lines: int = 0
    spaced: bool = False  # Whether a space follows each separator.
    quoted: bool = True

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(
            itertools.islice(lines, self.skipped_lines, None),
            delimiter=self.separator,
            skipinitialspace=self.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=True,
        )

    @property
    def regularity(self) -> float:
        """The share of the rows that are as wide as the table."""
        return sum(len(row) == self.width for row in self.sample) / max(1, len(self.sample))


def is_value(cell: str) -> bool:
    """Whether it is a number, a date, a code or an address, and so neither text nor a name."""
    start = cell[:64].strip()
    digits, letters = sum(map(str.isdigit, start)), sum(map(str.isalpha, start))
    one_word = len(start.split()) == 1
    return digits > letters or start in _NO_VALUE or (one_word and (digits > 3 or "://" in start))


def has_scores(header: Sequence[str]) -> bool:
    """Whether `score` wrote it."""
    return sum(bool(SCORE_COLUMN.fullmatch(name)) for name in header) > 1


def find_layout(lines: Callable[[], Iterator[str]], fields: Sequence[str], name: str) -> Layout:
    """Each call of `lines` reads the file from its start. `fields` are those of --text_field."""
    csv.field_size_limit(MAX_RECORD_LENGTH)
    start, length = [], 0
    for line in itertools.islice(lines(), _SAMPLE_LINES):
        start.append(line)
        if (length := length + len(line)) > _SAMPLE_CHARACTERS and len(start) > _TITLE_ROWS:
            break
    stated = _STATED_SEPARATOR.fullmatch(start[0]) if start else None
    separators = stated[1] if stated else f"{NO_SEPARATOR},\t;|"
    found = (_layout(start, int(bool(stated)), separator, fields) for separator in separators)
    _, layout = max(found, key=lambda pair: pair[0])
    if not (layout.header or fields or not layout.sample or _starts_with_data(layout.sample)):
        first = ", ".join(f"{cell!r:.60}" for cell in layout.sample[0][:30])
        raise UserError(
            f"The first row of {name} could be a header or a record: {first}. If it is a header,"
            " name the column of text, as in --text_field=NAME. If not, give that column's number,"
            " as in --text_field=1."
        )
    if layout.separator in ("\t", NO_SEPARATOR) and not _quotes_hold(lines(), layout):
        return dataclasses.replace(layout, quoted=False)  # As many programs write TSV.
    return layout


def _layout(
    lines: Sequence[str], skipped: int, separator: str, fields: Sequence[str]
) -> tuple[tuple[float, ...], Layout]:
    """The table that this separator gives, after how good a table it is."""
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True)
    rows, ends, after_gap, gap = [], [], [], False  # Of the rows that are not blank.
    with contextlib.suppress(csv.Error):  # Reading the table will name the line.
        for row in reader:
            if is_filled := any(map(str.strip, row)):
                rows.append(row)
                ends.append(skipped + reader.line_num)
                after_gap.append(gap)
            gap = not is_filled
    widths = collections.Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    layout, named = Layout(separator, width, rows, skipped_lines=skipped), False
    if (found := _header_row(rows, after_gap, width, fields)) is not None:
        header = [cell.strip() for cell in rows[found]]
        named = _has(header, fields or ["text"])
        spaced = lines[ends[found] - 1].count(f"{separator} ") == len(header) - 1 > 0
        layout = Layout(separator, len(header), rows[found + 1 :], header, ends[found], spaced)
    if separator == NO_SEPARATOR:
        return (named, 0.5, bool(layout.header)), layout
    # In a column of sentences, a space follows each comma.
    after = [line.partition(separator)[2][:1] for line in lines]
    in_sentences = separator in ",;" and 2 * after.count(" ") > len("".join(after))
    if layout.width == 1 or (in_sentences and not (named or (layout.header and found == 0))):
        return (-1,), layout
    regularity = max(round(layout.regularity, 1), 0.6 * bool(layout.header))
    return (named, regularity, bool(layout.header), layout.width * (regularity > 0.5)), layout


def _header_row(
    rows: Sequence[list[str]], after_gap: Sequence[bool], width: int, fields: Sequence[str]
) -> int | None:
    """The row that is surely the header. Above it stand only titles: shorter rows, or a gap."""
    if rows and has_scores(rows[0]):
        return 0
    if not rows or (fields and all(map(str.isdecimal, fields))):
        return None
    # The column of row numbers that pandas writes has no name.
    filled = [1 + sum(bool(cell.strip()) for cell in row[1:]) for row in rows[:_TITLE_ROWS]]
    least, ranks = min(2, statistics.median_low(filled)), {}
    for n, row in enumerate(rows[:_TITLE_ROWS]):
        if filled[n] < least or len(row) < min(2, width) or row in rows[:n]:
            continue
        typical = statistics.median_high(filled[n + 1 :] or [1])  # Of the rows below.
        is_first = max(filled[:n], default=0) < min(filled[n], typical)
        signs = _signs_of_header(row, rows[n + 1 :]) if is_first or after_gap[n] else 0
        is_named = bool(fields) and _has(row, fields)
        if is_named or signs >= (1 if is_first else min(2, width)):
            ranks[n] = (is_named, signs)
    return max(ranks, key=ranks.__getitem__, default=None)


def _has(row: Sequence[str], fields: Sequence[str]) -> bool:
    return {field.casefold() for field in fields} <= {cell.strip().casefold() for cell in row}


def _columns(row: Sequence[str], below: Sequence[list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Each filled cell of `row`, with the filled cells below it. Joined files repeat a header."""
    others = [other for other in below[:200] if other != row]
    for n, cell in enumerate(row):
        if cell.strip():
            yield cell.strip(), [o[n].strip() for o in others if n < len(o) and o[n].strip()]


def _mostly(test: Callable[[str], bool], cells: Sequence[str]) -> bool:
    return bool(cells) and sum(map(test, cells)) >= 0.9 * len(cells)


def _signs_of_header(row: Sequence[str], below: Sequence[list[str]]) -> int:
    """A sign is a usual name, or a cell unlike those below. A row that may be a record has none."""
    columns = list(_columns(row, below))
    if len(row) == 1:  # Any word could start a list of words.
        [(cell, cells)] = columns
        stands_out = cell.islower() or cell.casefold() == "text" or _mostly(_is_phrase, cells)
        return bool(_USUAL_NAME.fullmatch(cell) and " " not in cell and stands_out)
    only_names = all(cell.isidentifier() for cell, _ in columns)
    signs = sum(
        bool(_USUAL_NAME.fullmatch(cell))
        + (
            _mostly(is_value, cells)
            or (only_names and len(cells) > 2 and _mostly(_is_phrase, cells))
        )
        for cell, cells in columns
    )
    if any(c.casefold() == "text" and (only_names or c not in cells) for c, cells in columns):
        return 0 if is_value(row[0]) else signs  # Years can name its other columns.
    has_phrase = any(" " in cell for cell, _ in columns)
    recurs = any(cell in cells for cell, cells in columns) and not (only_names and signs > 1)
    return 0 if any(map(is_value, row)) or recurs or (has_phrase and signs < 2) else signs


def _is_phrase(cell: str) -> bool:
    return " " in cell and len(cell) > 12


def _starts_with_data(rows: Sequence[list[str]]) -> bool:
    """Whether a cell of the first row is like those below it in a way that no name is."""
    columns = list(_columns(rows[0], rows[1:]))
    if any(is_value(cell) != _mostly(is_value, cells) for cell, cells in columns if cells):
        return False
    return any(cells and (is_value(cell) or cell in cells) for cell, cells in columns)


def _quotes_hold(lines: Iterator[str], layout: Layout) -> bool:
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


def rows(
    lines: Iterator[str], layout: Layout, needed: int, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of its line. A row may leave out the cells after the `needed`."""
    reader, width, header = layout.reader(lines), layout.width, list(layout.header)
    full = max((n + 1 for n, cell in enumerate(header) if cell), default=width)
    often_short = 2 * sum(len(row) < full for row in layout.sample) > len(layout.sample)
    line, before, line_before = layout.skipped_lines + 1, [""] * width, 0

    def fault(line: int, problem: str) -> UserError:
        return UserError(
            f"The row on line {line} of {name} {problem}. Put quotes around a cell that holds a"
            " separator, a quote or a line end, and double each quote in it."
        )

    try:
        for row in reader:
            # In a table of one column, "" is how an empty cell is written.
            if any(map(str.strip, row)) or (width == 1 and row == [""]):
                if len(row) < needed or any(map(str.strip, row[width:])):
                    raise fault(line, f"has {len(row)} cells, but the table has {width} columns")
                # A line end outside quotes cuts a row into two that would fit together.
                may_be_cut = len(before) < full and len(before) + len(row) - 1 <= width
                if may_be_cut and not (is_value(row[0]) if is_value(before[0]) else often_short):
                    raise fault(line_before, f"has only {len(before)} of {width} cells")
                before, line_before = row, line
                is_header = (
                    header and row[0].strip() == header[0] and [*map(str.strip, row)] == header
                )
                if width == 1 or not is_header:  # Joined files repeat it.
                    yield line, row[:width] + [""] * (width - len(row))
            line = layout.skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise fault(line, f"is not valid CSV ({error})") from None

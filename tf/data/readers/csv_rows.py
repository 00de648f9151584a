"""The separator, the header and the rows of a CSV file. No data cell becomes a header."""

import collections
import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...system.errors import UserError
from ...system.text_files import MAX_RECORD_LENGTH
from .text_field import SCORE_COLUMN, is_value, listed

NO_SEPARATOR = "\x1f"  # For a table of one column, whose commas are text.

_SAMPLE_LINES, _TITLE_ROWS, _MANY_ROWS = 300, 20, 20
_STATED_SEPARATOR = re.compile(r'"?sep=([^"\s]|\t)"?[,;\t]*\s*', re.IGNORECASE)
_USUAL_NAME = re.compile(
    r"([A-Z]\w* (?=[A-Z])|\w+_)?(?i:(id|date|time|timestamp|name|user|author|speaker|label|title"
    r"|text|body|content|message|review|comment|sentence|word|prompt|question|answer|tweet|lyric"
    r"|category|sentiment|description|summary|headline|abstract|response|output|quote|line"
    r"|poem|caption|article)s?)"
)


class Layout(NamedTuple):
    """`sample` has the first rows of data, which starts after `skipped_lines`."""

    separator: str
    width: int
    sample: list[list[str]]
    skipped_lines: int
    header: Sequence[str] = ()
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


def has_scores(header: Sequence[str]) -> bool:
    """Whether `score` wrote it."""
    return sum(bool(SCORE_COLUMN.fullmatch(name)) for name in header) > 1


def find_layout(lines: Callable[[], Iterator[str]], fields: Sequence[str], name: str) -> Layout:
    """Each call of `lines` reads the file from its start. `fields` are those of --text_field."""
    csv.field_size_limit(MAX_RECORD_LENGTH)
    start = [line[: 2**16] for line in itertools.islice(lines(), _SAMPLE_LINES)]
    stated = _STATED_SEPARATOR.fullmatch(start[0]) if start else None
    separators = stated[1] if stated else f"{NO_SEPARATOR},\t;|"
    found = (_layout(start, int(bool(stated)), separator, fields) for separator in separators)
    _, layout = max(found, key=lambda pair: pair[0])
    if layout.sample and not (layout.header or fields or _starts_with_data(layout.sample)):
        first = listed(layout.sample[0])
        raise UserError(
            f"The first row of {name} could be a header or a record: {first}. If it is a header,"
            " name the column of text, as in --text_field=NAME. If not, give that column's number,"
            " as in --text_field=1."
        )
    may_be_bare = layout.separator not in ",;"  # Between tabs or bars, many programs quote nothing.
    return layout._replace(quoted=not may_be_bare or _quotes_hold(lines(), layout))


def _layout(
    lines: Sequence[str], skipped: int, separator: str, fields: Sequence[str]
) -> tuple[tuple[float, ...], Layout]:
    """The table that this separator gives, after how good a table it is."""
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True)
    rows, ends, gaps = [], [], set()  # A gap is known by the number of the row after it.
    with contextlib.suppress(csv.Error):  # Reading the table will name the line.
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append(cells)
                ends.append(skipped + reader.line_num)
            else:
                gaps.add(len(rows))
    widths = collections.Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    layout = Layout(separator, width, rows, skipped)
    if (n := _header_row(rows, gaps, width, fields)) is not None:
        spaced = lines[ends[n] - 1].count(f"{separator} ") == len(rows[n]) - 1 > 0
        layout = Layout(separator, len(rows[n]), rows[n + 1 :], ends[n], rows[n], spaced)
    named, headed = _has(layout.header, fields or ["text"]), bool(layout.header)
    if separator == NO_SEPARATOR:
        return (named, 0.5, headed), layout
    # In a column of sentences, a space follows each comma.
    after = "".join(line.partition(separator)[2][:1] for line in lines)
    in_sentences = separator in ",;" and 2 * after.count(" ") > len(after)
    if layout.width == 1 or (in_sentences and not named and n != 0):
        return (-1,), layout
    share = statistics.fmean([len(row) == layout.width for row in layout.sample] or [0])
    regularity = max(round(share, 1), 0.6 * headed)
    return (named, regularity, headed, layout.width * (regularity > 0.5), len(rows)), layout


def _header_row(
    rows: Sequence[list[str]], gaps: set[int], width: int, fields: Sequence[str]
) -> int | None:
    """The row that is surely the header. Above it stand only titles: shorter rows, or a gap."""
    numbers = [*filter(None, rows[0])] if rows else []  # As pandas names columns without names.
    is_numbered = numbers == [*map(str, range(len(numbers)))] and _has(numbers, fields)
    if rows and (has_scores(rows[0]) or is_numbered):
        return 0
    if not rows or (fields and all(map(str.isdecimal, fields))):
        return None
    # The column of row numbers that pandas writes has no name.
    filled = [1 + sum(map(bool, row[1:])) for row in rows[:_TITLE_ROWS]]
    least, ranks = min(2, statistics.median_low(filled)), {}
    for n, row in enumerate(rows[:_TITLE_ROWS]):
        if filled[n] < least or len(row) < min(2, width) or row in rows[:n]:
            continue
        typical = statistics.median_high(filled[n + 1 :] or [1])  # Of the rows below.
        is_first = max(filled[:n], default=0) < min(filled[n], typical)
        signs = _signs_of_header(rows[n:]) if is_first or n in gaps else 0
        is_named = bool(fields) and _has(row, fields)
        if is_named or signs >= (1 if is_first else min(2, width)):
            ranks[n] = (is_named, signs)
    return max(ranks, key=ranks.__getitem__, default=None)


def _has(row: Sequence[str], fields: Sequence[str]) -> bool:
    return {*map(str.casefold, fields)} <= {*map(str.casefold, row)}


def _columns(rows: Sequence[list[str]]) -> list[tuple[str, list[str]]]:
    """Each filled cell of the first row, with those below it. Joined files repeat a header."""
    columns = itertools.zip_longest(rows[0], *(row for row in rows if row != rows[0]))
    return [(cell, list(filter(None, below))) for cell, *below in columns if cell]


def _mostly(facts: Iterable[bool]) -> bool:
    return statistics.fmean([*facts] or [0]) >= 0.9


def _signs_of_header(rows: Sequence[list[str]]) -> int:
    """A sign is a usual name, or a cell unlike those below. A row that may be a record has none."""
    row, columns, signs = rows[0], _columns(rows), 0
    only_names = all(cell.isidentifier() for cell, _ in columns)
    for cell, below in columns:
        is_usual = bool(_USUAL_NAME.fullmatch(cell))
        if len(row) == 1:  # Any word could start a list of words.
            unlike = [" " in text or cell.islower() > text.islower() for text in below]
            return is_usual and only_names and (cell.casefold() == "text" or _mostly(unlike))
        is_the_only_word = only_names and _is_the_only_word(cell, below)
        signs += is_usual + (_mostly(map(is_value, below)) or is_the_only_word)
    if any(c.casefold() == "text" and (only_names or c not in below) for c, below in columns):
        return 0 if is_value(row[0]) else signs  # Years can name its other columns.
    # A list of words may well have the name of its column, but only once.
    recurs = any(below.count(cell) > (only_names and signs > 1) for cell, below in columns)
    has_phrase = any(" " in cell for cell in row)
    return 0 if any(map(is_value, row)) or recurs or (has_phrase and signs < 2) else signs


def _starts_with_data(rows: Sequence[list[str]]) -> bool:
    """Whether the first row is like those below it, and in a way that no header is."""
    columns = [(cell, below) for cell, below in _columns(rows) if below]
    is_alike = all(is_value(cell) == _mostly(map(is_value, below)) for cell, below in columns)
    is_data = any(is_value(cell) or cell in below for cell, below in columns)
    may_be_a_name = any(
        (_USUAL_NAME.fullmatch(cell) and cell not in below) or _is_the_only_word(cell, below)
        for cell, below in columns
    )
    return is_alike and is_data and not may_be_a_name


def _is_the_only_word(cell: str, below: Sequence[str]) -> bool:
    phrases = (" " in text or len(text) > 5 * len(cell) for text in below)  # Chinese has no spaces.
    return cell.isidentifier() and len(below) >= _MANY_ROWS and all(phrases)


def _quotes_hold(lines: Iterator[str], layout: Layout) -> bool:
    """Whether quotes enclose cells in all of the file. If not, they are part of the text."""
    gaps, separator = layout.width - 1, layout.separator
    try:
        for row in layout.reader(lines):
            # A quote that opens one row's text and another's that closes it: whole rows in a cell.
            if gaps and any("\n" in cell and cell.count(separator) >= gaps for cell in row):
                return any(x.count(separator) != gaps for x in separator.join(row).splitlines())
    except csv.Error:
        return False
    return True


def rows(lines: Iterator[str], layout: Layout, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of its line. It may leave out empty cells at its end."""
    reader, width, header = layout.reader(lines), layout.width, _as_names(layout.header)
    full = max((n + 1 for n, cell in enumerate(header) if cell), default=width)
    often_short = 2 * sum(len(row) < full for row in layout.sample) > len(layout.sample)
    line, before, line_before = layout.skipped_lines + 1, [""] * width, 0
    try:
        for row in reader:
            # In a table of one column, "" is how an empty cell is written.
            if any(map(str.strip, row)) or (width == 1 and row == [""]):
                if any(map(str.strip, row[width:])):
                    raise fault(line, name, f"has {len(row)} cells, but the table has {width}")
                # A line end outside quotes cuts a row into two that would fit together.
                may_be_cut = len(before) < full and len(before) + len(row) - 1 <= width
                if may_be_cut and not (is_value(row[0]) if is_value(before[0]) else often_short):
                    raise fault(line_before, name, f"has only {len(before)} of {width} cells")
                before, line_before = row, line
                if width == 1 or _as_names(row) != header:  # Joined files repeat it.
                    yield line, row[:width]
            line = layout.skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise fault(line, name, f"is not valid CSV ({error})") from None


def _as_names(row: Sequence[str]) -> list[str]:
    return [cell[:256].strip('\ufeff" \t').casefold() for cell in row]


def fault(line: int, name: str, problem: str) -> UserError:
    return UserError(
        f"The row on line {line} of {name} {problem}. Put quotes around a cell that holds a"
        " separator, a quote or a line end, and double each quote in it."
    )

"""Tells the header of a CSV file from titles above it and from data.

A row of data that is taken for the header is lost, and a header that is taken for data shifts all
rows. So `find_header` and `starts_with_data` both answer only if they are sure.
"""

import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .score_columns import has_score_columns

Row = list[str]

_MAX_TITLE_ROWS = 20
_MANY_ROWS = 20
_WORDS_FOR_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "unknown", "missing", "-", "?"}
_URL_OR_PATH = re.compile(r"://|/.*\.\w+$")
_USUAL_NAME = re.compile(
    r"([A-Z]\w* (?=[A-Z])|\w+_)?"  # As in `Review Text` or `user_id`.
    r"(?i:(id|date|time|timestamp|name|user|author|speaker|label|title|text|body|content|message"
    r"|review|comment|sentence|word|prompt|question|answer|tweet|lyric|category|sentiment"
    r"|description|summary|headline|abstract|response|output|quote|line|poem|caption|article)s?)"
)


class _Column(NamedTuple):
    """A cell of the row that may be the header, and the filled cells below it."""

    top: str
    below: list[str]

    @property
    def has_usual_name(self) -> bool:
        return bool(_USUAL_NAME.fullmatch(self.top))

    @property
    def has_numbers_below(self) -> bool:
        return _nearly_all(map(is_number_or_code, self.below))

    @property
    def is_word_above_phrases(self) -> bool:
        if not self.top.isidentifier() or len(self.below) < _MANY_ROWS:
            return False
        # Chinese has no spaces, so length counts too.
        return all(" " in cell or len(cell) > 5 * len(self.top) for cell in self.below)


def is_number_or_code(cell: str) -> bool:
    """Returns whether a cell is a number, a date, a code or an address, and so not a name."""
    start = cell[:64].strip()
    digits = sum(map(str.isdigit, start))
    letters = sum(map(str.isalpha, start))
    is_code = len(start.split()) == 1 and (digits > 3 or bool(_URL_OR_PATH.search(start)))
    return digits > letters or is_code or start.lower() in _WORDS_FOR_NO_VALUE


def has_names(row: Sequence[str], names: Sequence[str]) -> bool:
    return set(map(str.casefold, names)) <= set(map(str.casefold, row))


def find_header(
    rows: Sequence[Row], rows_after_gap: set[int], width: int, text_fields: Sequence[str]
) -> int | None:
    """Returns the index of the row that is surely the header, if there is one."""
    if not rows:
        return None
    if has_score_columns(rows[0]) or _is_numbered_by_pandas(rows[0], text_fields):
        return 0
    if text_fields and all(map(str.isdecimal, text_fields)):  # The user says that there is none.
        return None

    merits = {}
    for index, is_below_titles in _possible_headers(rows, width):
        has_text_fields = bool(text_fields) and has_names(rows[index], text_fields)
        signs = 0
        if is_below_titles or index in rows_after_gap:
            signs = _signs_of_header(rows[index:])
        signs_needed = 1 if is_below_titles else min(2, width)
        if has_text_fields or signs >= signs_needed:
            merits[index] = (has_text_fields, signs)
    return max(merits, key=merits.__getitem__, default=None)


def starts_with_data(rows: Sequence[Row]) -> bool:
    """Returns whether the first row is like those below it, in a way that no header is."""
    columns = [column for column in _columns(rows) if column.below]
    for column in columns:
        if is_number_or_code(column.top) != column.has_numbers_below:
            return False
        if column.has_usual_name and column.top not in column.below:
            return False
        if column.is_word_above_phrases:
            return False
    return any(is_number_or_code(top) or top in below for top, below in columns)


def _is_numbered_by_pandas(row: Row, text_fields: Sequence[str]) -> bool:
    """pandas calls columns without names 0, 1, 2 and so on."""
    names = [cell for cell in row if cell]
    return names == [str(number) for number in range(len(names))] and has_names(names, text_fields)


def _possible_headers(rows: Sequence[Row], width: int) -> Iterable[tuple[int, bool]]:
    """Yields each early row that is wide enough, and whether only shorter rows stand above it."""
    rows = rows[:_MAX_TITLE_ROWS]
    # The first cell always counts, because pandas gives its column of row numbers no name.
    filled = [1 + sum(map(bool, row[1:])) for row in rows]
    fewest_filled = min(2, statistics.median_low(filled))
    for index, row in enumerate(rows):
        if filled[index] >= fewest_filled and len(row) >= min(2, width) and row not in rows[:index]:
            usually_filled = statistics.median_high(filled[index + 1 :] or [1])
            yield index, max(filled[:index], default=0) < min(filled[index], usually_filled)


def _signs_of_header(rows: Sequence[Row]) -> int:
    """Counts the usual names in the first row, and its cells that are unlike those below them.

    The count is 0 if the row may be data.
    """
    columns = _columns(rows)
    if len(rows[0]) == 1:
        return int(_is_header_of_only_column(columns[0]))
    has_only_words = all(column.top.isidentifier() for column in columns)
    signs = 0
    for column in columns:
        signs += column.has_usual_name
        signs += column.has_numbers_below or (has_only_words and column.is_word_above_phrases)
    return 0 if _may_be_data(rows[0], columns, signs, has_only_words) else signs


def _is_header_of_only_column(column: _Column) -> bool:
    """Any word could start a list of words, so even a usual name must differ from the rest."""
    if not (column.has_usual_name and column.top.isidentifier()):
        return False
    differs = (
        " " in cell or (column.top.islower() and not cell.islower()) for cell in column.below
    )
    return column.top.casefold() == "text" or _nearly_all(differs)


def _may_be_data(row: Row, columns: Sequence[_Column], signs: int, has_only_words: bool) -> bool:
    for top, below in columns:
        if top.casefold() == "text" and (has_only_words or top not in below):
            return is_number_or_code(row[0])  # Its other columns may be named by years.
    # A column of words may well hold its own name, but only once.
    allowed_repeats = 1 if has_only_words and signs > 1 else 0
    if any(below.count(top) > allowed_repeats for top, below in columns):
        return True
    has_phrase = any(" " in cell for cell in row)
    return any(map(is_number_or_code, row)) or (has_phrase and signs < 2)


def _columns(rows: Sequence[Row]) -> list[_Column]:
    """Returns the columns whose top cell is filled. Files that were joined repeat their header."""
    other_rows = (row for row in rows if row != rows[0])
    columns = itertools.zip_longest(rows[0], *other_rows)
    return [_Column(top, list(filter(None, below))) for top, *below in columns if top]


def _nearly_all(facts: Iterable[bool]) -> bool:
    return statistics.fmean(list(facts) or [0]) >= 0.9

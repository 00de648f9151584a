"""Which column of a table holds the text. The first of these rules that applies decides:

1. The columns that --text_field names.
2. A column called `text`, `messages` (if it holds a chat) or `input_ids`.
3. The column with over two thirds of all the characters in the tables, unless it repeats itself.
4. Otherwise the user is asked.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...system.errors import UserError
from .field_text import MISSING, find_name, leaves, listed, value_as_text, value_at
from .record import Record
from .score_columns import is_score_column

USUAL_NAMES = ("text", "messages", "input_ids")

Rows = Sequence[Mapping[str, Any]]  # The fields of a table's first records.


def column_with_usual_name(rows: Rows, names: Sequence[str], source: str) -> str | None:
    """Returns the first of `names` that the table has, as the table spells it."""
    columns = _columns_of(rows)
    for name in names:
        column = find_name(columns, name, source)
        if column is not None and (name != "messages" or _holds_chats(rows, column)):
            return column
    return None


def _holds_chats(rows: Rows, column: str) -> bool:
    values = (row.get(column) for row in rows)
    return any(isinstance(value, list) and value_as_text(value) for value in values)


def column_with_most_characters(records: Iterable[Record]) -> str | None:
    """Returns the column that has over two thirds of the characters of `records`, if one does."""
    sizes: collections.Counter[str] = collections.Counter()
    repeats: collections.Counter[str] = collections.Counter()  # Of the value in the row above.
    previous: dict[str, str] = {}
    record_count = 0
    fields: Mapping[str, Any] = {}
    for record in records:
        fields = record.fields or {}
        for path, text in leaves(fields):
            sizes[path] += len(text)
            repeats[path] += text == previous.get(path)
            previous[path] = text
        record_count += 1

    # `score` added those columns to a table that had a column of text.
    own_sizes = {path: size for path, size in sizes.items() if not is_score_column(path)}
    largest = max(own_sizes, key=own_sizes.__getitem__, default=None)
    if largest is None or 3 * own_sizes[largest] <= 2 * sum(own_sizes.values()):
        return None
    if repeats[largest] > record_count / 2:  # Such as a prompt that every row has.
        return None
    # A lone object with nested text may be one record or many, which only the user knows.
    return largest if record_count > 1 or largest in fields else None


def has_column(rows: Rows, path: str, source: str) -> bool:
    if find_name(_columns_of(rows), path, source) is not None:
        return True
    return any(value_at(row, path, source) not in (MISSING, None) for row in rows)


def require_column(rows: Rows, path: str, flag: str, source: str) -> str:
    """Returns the column that `flag` names as the table spells it, or refuses if there is none."""
    if not has_column(rows, path, source):
        raise missing_column(rows, path, flag, source)
    return find_name(_columns_of(rows), path, source) or path


def missing_column(rows: Rows, path: str, flag: str, source: str) -> UserError:
    """Returns the error for a column that `flag` names and the table lacks."""
    columns = listed([*_columns_of(rows), *_letters_by_column(rows)])
    return UserError(f"{source} has no column {path!r}; it has {columns}. Name one with {flag}.")


def unclear_column(rows: Rows, source: str) -> UserError:
    """Returns the error that asks the user which column of a table holds the text."""
    letters = _letters_by_column(rows)
    columns = listed([*_columns_of(rows), *letters])
    likeliest = max(letters, key=letters.__getitem__, default="NAME")
    return UserError(
        f"It is not clear which column of {source} holds the text; it has {columns}. Name the"
        f" column, as in --text_field={likeliest!r}, and repeat the flag to join several. Or give"
        " --plain_text to read the file as it stands."
    )


def _letters_by_column(rows: Rows) -> dict[str, int]:
    """Counts the letters in each column, nested ones included. A column of numbers has none."""
    letters: dict[str, int] = collections.defaultdict(int)
    for row in rows:
        for path, text in leaves(row):
            letters[path] += sum(map(str.isalpha, text))
    return letters


def _columns_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))

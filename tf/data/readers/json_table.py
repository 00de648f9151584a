"""JSON: each value of JSON Lines, or each item of a file's one array, is a record.

A record keeps its source, so that `score --output` passes numbers on with all their digits.
"""

import collections
import itertools
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from ...system.errors import UserError
from ...system.text_files import TextFile, read_text, too_long
from ...tokenization.token_ids import is_id_sequence
from .field_text import value_as_text
from .record import ReadOptions, Record

_START_OF_VALUE = re.compile(r"[^\s,\ufeff]")
_START_OF_IDS = re.compile(r"\[\s*-?\d")
_LONG_RECORD = 2**22  # Characters.
_parse_value = json.JSONDecoder().raw_decode


def read(file: TextFile, options: ReadOptions) -> Iterator[Record]:
    """Yields each record. A .json file that is one object may hold many."""
    records = itertools.chain.from_iterable(read_batches(file, options))
    if file.suffix != ".json":
        return records
    first_two = list(itertools.islice(records, 2))
    is_one_object = len(first_two) == 1 and not _starts_with_array(file, options)
    if is_one_object and first_two[0].fields:
        return _records_within(first_two[0], options.text_fields)
    return itertools.chain(first_two, records)


def read_batches(file: TextFile, options: ReadOptions) -> Iterator[list[Record]]:
    """Yields the records that each piece of the file completes, without waiting for the next."""
    pieces = read_text(file, options.encoding)
    start = _read_start(pieces)
    parser = _Parser(str(file), options.limit, is_one_array=_is_one_array(start))
    for piece in itertools.chain([start], pieces):
        records = parser.add(piece)
        if records:
            yield records
    yield parser.finish()


def _starts_with_array(file: TextFile, options: ReadOptions) -> bool:
    return next(read_text(file, options.encoding)).lstrip().startswith("[")


def _read_start(pieces: Iterator[str]) -> str:
    """Returns enough of the text to tell one array from JSON Lines whose lines are arrays."""
    start = next(pieces, "")
    if not start.lstrip().startswith("["):
        return start
    while len(start) < _LONG_RECORD and "\n" not in start.strip():
        piece = next(pieces, None)
        if piece is None:
            break
        start += piece
    return start


def _is_one_array(start: str) -> bool:
    """Returns whether a file that starts so is one array, whose items are the records."""
    start = start.strip()
    if not start.startswith("[") or _START_OF_IDS.match(start):
        return False
    try:
        _, end = _parse_value(start)
    except (ValueError, RecursionError):
        return True  # The array goes on beyond the start.
    return end == len(start)


class _Parser:
    """Parses one JSON value after another, from a text that arrives in pieces."""

    def __init__(self, source: str, limit: int, *, is_one_array: bool) -> None:
        self._source = source
        self._limit = limit
        self._is_one_array = is_one_array
        self._brackets_to_come = "[]" if is_one_array else ""
        self._unparsed = ""
        self._line = 1  # On which `_unparsed` starts.
        self._length_at_last_try = 0

    def add(self, piece: str) -> list[Record]:
        """Returns the records that `piece` completes."""
        self._unparsed += piece
        # Trying a long record again after each piece would take quadratic time.
        if _LONG_RECORD < len(self._unparsed) < min(2 * self._length_at_last_try, self._limit):
            return []
        return self._parse(is_final=False)

    def finish(self) -> list[Record]:
        records = self._parse(is_final=True)
        if self._brackets_to_come:
            raise UserError(
                f"{self._source} ends inside its JSON array. Copy or download it again."
            )
        return records

    def _parse(self, *, is_final: bool) -> list[Record]:
        text = self._unparsed
        records = []
        position = 0
        while True:
            found = _START_OF_VALUE.search(text, position)
            start = found.start() if found else len(text)
            self._line += text.count("\n", position, start)
            position = start
            if not found:
                break
            if self._brackets_to_come.startswith(text[start]):
                self._brackets_to_come = self._brackets_to_come[1:]
                position += 1
                continue
            parsed = self._parse_at(text, start, is_final)
            if parsed is None:
                break
            value, position = parsed
            records.append(self._record(value, text[start:position]))
            self._line += text.count("\n", start, position)

        self._unparsed = text[position:]
        self._length_at_last_try = len(self._unparsed)
        if len(self._unparsed) > self._limit:
            raise too_long(f"The record on line {self._line} of {self._source}", self._limit)
        return records

    def _parse_at(self, text: str, start: int, is_final: bool) -> tuple[Any, int] | None:
        """Returns a value and its end, or None if the rest of it is yet to come."""
        try:
            return _parse_value(text, start)
        except json.JSONDecodeError as error:
            # An error in the last few characters may be half of a word, such as `tru`.
            may_be_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 10
            if may_be_cut and not is_final:
                return None
            raise self._error(f" ({error.msg.removesuffix(' at')})") from None
        except (ValueError, RecursionError):
            raise self._error() from None

    def _record(self, value: Any, source: str) -> Record:
        is_after_the_array = self._is_one_array and not self._brackets_to_come
        if is_after_the_array or not isinstance(value, dict | list | str | None):
            raise self._error()
        if isinstance(value, dict):
            return Record(self._line, fields=value, source=source)
        return Record(self._line, fields=_fields_of(value), source=f'{{"text": {source}}}')

    def _error(self, reason: str = "") -> UserError:
        return UserError(
            f"Line {self._line} of {self._source} is not a JSON object{reason}. Give one object on"
            " each line, or one array of objects. Or read the file as it stands, with --plain_text."
        )


def _fields_of(value: list[Any] | str | None) -> dict[str, Any] | None:
    """Returns the fields of a record that is not an object.

    `[{"said": "Hi"}, {"said": "Hello"}]` has the field `said`, which is `["Hi", "Hello"]`.
    """
    if value is None:
        return None
    if isinstance(value, str) or not all(isinstance(item, dict) for item in value):
        return {"text": value}
    fields: dict[str, Any] = collections.defaultdict(list)
    for item in value:
        for name, item_value in item.items():
            fields[name].append(item_value)
    if "text" not in fields and value_as_text(value) is not None:  # The turns of a chat.
        fields["text"] = value
    return dict(fields)


def _records_within(only: Record, text_fields: Sequence[str]) -> Iterator[Record]:
    """Yields the records that a file's only object holds, or else that object itself."""
    whole = json.loads(only.source, parse_float=collections.UserString)  # A float loses digits.
    inner = _items_on_the_path(whole, text_fields) or _rows_of_columns(whole)
    if not inner:
        yield only
    for fields in inner:
        source = _dumps_with_digits(fields)
        yield Record(only.line, fields=json.loads(source), source=source)


def _items_on_the_path(whole: dict[str, Any], text_fields: Sequence[str]) -> list[dict[str, Any]]:
    """With --text_field=songs.lyrics, each item of the list `songs` is a record."""
    steps = [path.partition(".") for path in text_fields]
    keys = {key for key, _, _ in steps}
    # `songs` alone means the whole list, and `songs.0.lyrics` one item.
    if len(keys) != 1 or not all(rest and not rest[0].isdecimal() for _, _, rest in steps):
        return []
    key = keys.pop()
    items = whole.get(key)
    return [{key: [item]} for item in items] if isinstance(items, list) else []


def _rows_of_columns(whole: dict[str, Any]) -> list[dict[str, Any]]:
    """pandas writes a table as `{"id": {"0": 7, "1": 8}, "text": {"0": "a", "1": "b"}}`."""
    if is_id_sequence(whole.get("input_ids")):  # One tokenized text, with its attention mask.
        return []
    columns = {name: _cells_by_row(value) for name, value in whole.items()}
    rows = next(iter(columns.values())).keys()
    if len(columns) < 2 or len(rows) < 2 or any(cells.keys() != rows for cells in columns.values()):
        return []
    return [{name: cells[row] for name, cells in columns.items()} for row in rows]


def _cells_by_row(value: Any) -> dict[Any, Any]:
    if isinstance(value, list) and not any(isinstance(cell, dict) for cell in value):
        return dict(enumerate(value))
    if isinstance(value, dict) and all(map(str.isdecimal, value)):
        return value
    return {}


def _dumps_with_digits(value: Any) -> str:
    """Returns JSON in which each `UserString` is a bare number."""
    tag = uuid.uuid4().hex  # No text has it.
    text = json.dumps(value, ensure_ascii=False, default=lambda number: f"{tag}{number}{tag}")
    return text.replace(f'"{tag}', "").replace(f'{tag}"', "")

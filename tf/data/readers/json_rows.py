"""The records of a JSON file, each with its source, so that `score` can pass it on as typed."""

import collections
import itertools
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from ...system import text_files
from ...system.errors import UserError
from ...system.text_files import MAX_SCORED_LENGTH
from .text_field import Row

_BARE = uuid.uuid4().hex  # Marks a string whose quotes are to go. No text has it.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")


def groups(pieces: Iterator[str], name: str, limit: int) -> Iterator[list[Row]]:
    """Of JSON Lines or of one array: the records that each piece completes."""

    def fault(reason: str = "") -> UserError:
        return UserError(
            f"Line {line} of {name} is not a JSON object{reason}. Give one object a line, or one"
            " array of objects. Or read the file as it stands, with --plain_text."
        )

    parse = json.JSONDecoder().raw_decode
    text, line, tried, brackets, count = "", 1, 0, "", 0
    for piece in itertools.chain(pieces, [""]):
        text += piece
        if piece and MAX_SCORED_LENGTH < len(text) < min(2 * tried, limit):
            continue  # Parsing a long record anew after each piece would take quadratic time.
        found: list[Row] = []
        end = 0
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
                raise fault(f" ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError):
                raise fault() from None
            source = text[start:end]
            if not isinstance(value, dict | str | None) or brackets == "[]":
                raise fault()
            if not isinstance(value, dict):
                value, source = None if value is None else {"text": value}, f'{{"text": {source}}}'
            found.append((line, value, (source, value or ())))
            line, count = line + source.count("\n"), count + 1
        text = text[end:]
        if (tried := len(text)) > limit:
            raise text_files.too_long(f"The record on line {line} of {name}", limit)
        if found:
            yield found
    if brackets == "[":
        raise UserError(f"{name} ends inside its JSON array. Copy or download it again.")


def unwrapped(rows: Iterator[Row], paths: Sequence[str]) -> Iterator[Row]:
    """A file's only object may hold its records.

    They are a list that all the `paths` lead through, or columns, as pandas writes them.
    """
    first = list(itertools.islice(rows, 2))
    if len(first) != 1 or not first[0][1]:
        return itertools.chain(first, rows)
    (line, _, (source, _)), keys = first[0], {re.sub(r"\.\D.*", ".", path) for path in paths}
    whole = json.loads(source, parse_float=collections.UserString)  # A float would lose digits.
    key, each = keys.pop() if len(keys) == 1 else "", list(map(_as_column, whole.values()))
    if key.endswith(".") and isinstance(items := whole.get(key[:-1]), list) and items:
        records = ({key[:-1]: [item]} for item in items)
    elif len(each) > 1 and len(each[0]) > 1 and all(c.keys() == each[0].keys() for c in each):
        records = ({name: c[at] for name, c in zip(whole, each, strict=True)} for at in each[0])
    else:
        return iter(first)
    return ((line, own := json.loads(text), (text, own)) for text in map(_source, records))


def _source(record: Any) -> str:
    text = json.dumps(record, ensure_ascii=False, default=lambda number: f"{_BARE}{number}{_BARE}")
    return text.replace(f'"{_BARE}', "").replace(f'{_BARE}"', "")


def _as_column(value: Any) -> dict[Any, Any]:
    """Its cells by their row."""
    if isinstance(value, list) and not any(isinstance(cell, dict) for cell in value):
        return dict(enumerate(value))
    return value if isinstance(value, dict) and all(map(str.isdecimal, value)) else {}

"""Which fields of a record hold its text, and the text that they give."""

import collections
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...system.errors import UserError

Row = tuple[int, Any, Any]  # Its number, its values by name or None, and its cells.
SCORE_COLUMN = re.compile(r"(log_prob|surprisal|perplexity|per_token|pieces|per_word)(_\d+)?")

_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "unknown", "missing", "-", "?"}
_ADDRESS = re.compile(r"://|/.*\.\w+$")
_DEEPEST = 12
_THOUGHT, _SAID = ("reasoning_content", "reasoning", "thinking"), ("content", "value", "text")
_NO_TEXT = re.compile(
    rf"{SCORE_COLUMN.pattern}|(.*[_. ])?(id|label|path|file_?name)", re.IGNORECASE
)
_MISSING: Any = object()


def is_value(cell: str) -> bool:
    """Whether it is a number, a date, a code or an address, and so neither text nor a name."""
    start = cell[:64].strip()
    digits, letters = sum(map(str.isdigit, start)), sum(map(str.isalpha, start))
    is_code = len(start.split()) == 1 and (digits > 3 or bool(_ADDRESS.search(start)))
    return digits > letters or start.lower() in _NO_VALUE or is_code


def find_name(names: Iterable[str], field: str, place: str) -> str | None:
    """The one of `names` that is `field`, if need be in another letter case."""
    alike = [name for name in names if name.strip().casefold() == field.casefold()]
    found = [name for name in alike if name == field] or alike
    if len(found) > 1:
        raise UserError(f"{place} has {len(found)} columns named {field!r}. Rename all but one.")
    return found[0] if found else None


def choose(usual: Sequence[str], columns: Sequence[str], sample: Sequence[Any], name: str) -> str:
    """A `usual` name; else a chat; else the field with over two thirds of the characters."""
    sizes = text_sizes(sample)
    found = [find_name(columns, field, name) for field in usual]
    is_chat = "messages" in sizes and any(isinstance(row.get("messages"), list) for row in sample)
    found += ["messages"] * is_chat
    most = [path for path, size in sizes.items() if 3 * size > 2 * sizes.total()]
    found += [path for path in most if path in columns or len(sample) > 1]  # One may hold many.
    found += columns if len(columns) == 1 and not sizes else []
    return next((field for field in found if field is not None), "text")


def require(field: str, flag: str, columns: Sequence[str], sample: Sequence[Any], name: str) -> str:
    """The field as the table spells it."""
    if (found := find_name(columns, field, name)) is not None:
        return found
    if any(_value(row, field, name) not in (_MISSING, None) for row in sample):
        return field
    sizes, fix = text_sizes(sample), f"Name one with {flag}"
    if flag == "--text_field":
        fix += "".join(f", such as {flag}={path!r}" for path, _ in sizes.most_common(1))
        fix += ", or repeat the flag to join several. --plain_text reads the file as it stands"
    raise UserError(f"{name} has no column {field!r}; it has {listed([*columns, *sizes])}. {fix}.")


def listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.60}" for name in dict.fromkeys(names)]
    return ", ".join(shown[:30] + ["..."] * (len(shown) > 30)) or "none"


def text_sizes(rows: Sequence[Any], step: int = 1) -> collections.Counter[str]:
    """The characters under each path, by every `step`th row.

    Values, ids and labels are no text, and one that many rows share counts once.
    """
    sizes: collections.Counter[str] = collections.Counter()
    found = collections.Counter(leaf for row in rows[::step] for leaf in _leaves(row))
    for (path, text), count in found.items():
        if text and not (is_value(text) or _NO_TEXT.fullmatch(path)):
            sizes[path] += step * len(text) * (count if 4 * step * count <= len(rows) else 1)
    return sizes


def _leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each text within `value`, after its path."""
    if depth and (text := _as_text(value)) is not None:
        yield path, text
    elif depth < _DEEPEST and isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if depth else key, depth + 1)
    elif depth < _DEEPEST and isinstance(value, list):
        for item in value:
            yield from _leaves(item, path, depth + 1)


def text_of(row: Any, fields: Sequence[str], place: str, *, named: bool) -> str | None:
    """The fields that are not empty, each on a line of its own. None if all are null.

    One that the user has `named` may also be missing, or be a number.
    """
    found = {f: value for f in fields if (value := _value(row, f, place)) is not _MISSING}
    if not (named or found):
        raise UserError(
            f"{place} has no field {fields[0]!r}; it has {listed(row)}. Name another with"
            f" --text_field, or give --text_field={fields[0]!r} to take such a record for empty."
        )
    # pandas writes NaN for null, and only NaN differs from itself.
    texts = {
        f: str(value) if named and type(value) in (int, float) else _as_text(value)
        for f, value in found.items()
        if value is not None and value == value
    }
    for field, text in texts.items():
        if text is None:
            raise UserError(
                f"{place} has no text in {field!r}, but a value of type"
                f" {type(found[field]).__name__}. Make that a string, or name another field with"
                f" --text_field. It has {listed(text_sizes([row]))}."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise UserError(f"{place} has half a character, {half}. Mend or remove it.") from None
    return "\n".join(filter(None, texts.values())) if texts else None


def _value(row: Any, path: str, place: str) -> Any:
    """What a name stands for, or a dotted path such as `answers.0.text` or `answers.text`."""
    if isinstance(row, list) and not path.partition(".")[0].isdecimal():
        each = (_value(item, path, place) for item in row if isinstance(item, dict))
        return [value for value in each if value is not _MISSING] or (_MISSING if row else None)
    if isinstance(row, list):
        row = {str(number): item for number, item in enumerate(row)}
    if not isinstance(row, dict):
        return None if row is None else _MISSING
    if (key := path if path in row else find_name(row, path, place)) is not None:
        return row[key]
    first, _, rest = path.partition(".")
    key = find_name(row, first, place)
    return _MISSING if key is None else _value(row[key], rest, place)


def _as_text(value: Any, depth: int = 0) -> str | None:
    """A list gives a line for each item, and a turn of a chat its role and all that it says."""
    if isinstance(value, str) or depth > _DEEPEST:
        return value if isinstance(value, str) else None
    if isinstance(value, list):
        items = [_as_text(item, depth + 1) for item in value if item is not None]
        return None if None in items else "\n".join(filter(None, items))
    if not isinstance(value, dict):
        return None
    role = value.get("role") or ("value" in value and value.get("from"))
    is_turn = isinstance(role, str) and value.keys() & {*_SAID, "tool_calls"}
    if not (is_turn or (depth > 1 and "type" in value)):  # A part of a turn may be a picture.
        return None
    calls = [value.get("tool_calls"), value.get("function_call"), "input" in value and value]
    spelt = (json.dumps(call, ensure_ascii=False, default=str) for call in calls if call)
    thought = next((text for text in map(value.get, _THOUGHT) if isinstance(text, str)), None)
    said = _as_text([thought, next(filter(None, map(value.get, _SAID)), None), *spelt], depth + 1)
    return f"{role}: {said}" if is_turn and said is not None else said

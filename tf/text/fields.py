"""Which fields of a record hold its text, and the text that they give."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import UserError
from .csv_rows import SCORE_COLUMN, is_value

_MISSING: Any = object()
_TURN_KEYS = (("role", "content"), ("from", "value"))


def find_name(names: Iterable[str], field: str, place: str) -> str | None:
    """The one of `names` that is `field`, if need be in another letter case."""
    alike = [name for name in names if name.strip().casefold() == field.casefold()]
    found = [name for name in alike if name == field] or alike
    if len(found) > 1:
        raise UserError(f"{place} has {len(found)} columns named {field!r}. Rename all but one.")
    return found[0] if found else None


def choose_fields(columns: Sequence[str], sample: Sequence[Any], name: str) -> list[str]:
    """`text`; else a chat's `messages`; else the field with over two thirds of the characters."""
    if (found := find_name(columns, "text", name)) is not None:
        return [found]
    if any(isinstance(row.get("messages"), list) for row in sample):
        return ["messages"]
    sizes = _sizes(sample)
    largest = [path for path, size in sizes.items() if 3 * size > 2 * sizes.total()]
    if largest or len(columns) == 1:
        return largest or [*columns]
    raise _no_such_field("text", "--text_field", columns, sample, name)


def require_fields(
    fields: Sequence[str], flag: str, columns: Sequence[str], sample: Sequence[Any], name: str
) -> None:
    for field in fields:
        nested = (_value(row, field, name) not in (_MISSING, None) for row in sample)
        if find_name(columns, field, name) is None and not any(nested):
            raise _no_such_field(field, flag, columns, sample, name)


def _no_such_field(
    field: str, flag: str, columns: Sequence[str], sample: Sequence[Any], name: str
) -> UserError:
    sizes = _sizes(sample)
    known = list(dict.fromkeys([*columns, *sizes]))
    listed = ", ".join(f"{path!r:.60}" for path in known[:30]) + ", ..." * (len(known) > 30)
    fix = f"Name one with {flag}"
    if flag == "--text_field":
        fix += "".join(f", such as {flag}={path!r}" for path, _ in sizes.most_common(1))
        fix += ", or repeat the flag to join several. --plain_text reads the file as it stands"
    return UserError(f"{name} has no column {field!r}, but {listed or 'no others'}. {fix}.")


def _sizes(sample: Sequence[Any]) -> collections.Counter[str]:
    """The characters of text under each path. Numbers, dates and addresses are no text."""
    sizes: collections.Counter[str] = collections.Counter()
    for row in sample:
        for path, value in _leaves(row):
            if (text := _as_text(value)) and not (is_value(text) or SCORE_COLUMN.fullmatch(path)):
                sizes[path] += len(text)
    return sizes


def _leaves(row: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict) and above.count(".") < 8:
            yield from _leaves(value, f"{above}{key}.")
        else:
            yield above + key, value


def text_of(row: Any, fields: Sequence[str], place: str, *, needed: bool = True) -> str | None:
    """The fields that are not empty, each on a line of its own. None if all are null."""
    values = [_value(row, field, place) for field in fields]
    if needed and all(value is _MISSING for value in values):
        others = ", ".join(f"{key!r:.60}" for key in list(row)[:30]) or "none"
        raise UserError(
            f"{place} has no field {fields[0]!r}, but {others}."
            " Give it one, which may be null, or name another field with --text_field."
        )
    texts = []
    for field, value in zip(fields, values, strict=True):
        if value is not None and value is not _MISSING:
            if (text := _as_text(value)) is None:
                raise UserError(
                    f"{place} has no text in {field!r}, but a value of type {type(value).__name__}."
                    f" Name a field of text, or one inside this by its path, as in {field}.NAME."
                )
            texts.append(text)
    joined = "\n".join(filter(None, texts))
    try:
        joined.encode()
    except UnicodeEncodeError as error:
        half = ascii(joined[error.start])
        raise UserError(f"{place} has half a character, {half}. Mend or remove it.") from None
    return joined if texts else None


def _value(row: Any, path: str, place: str) -> Any:
    """What a name stands for, or a dotted path such as `answers.0.text`."""
    if row is None:
        return None
    if isinstance(row, dict) and path in row:
        return row[path]
    if isinstance(row, list):
        row = {str(number): item for number, item in enumerate(row)}
    if not isinstance(row, dict):
        return _MISSING
    if (key := find_name(row, path, place)) is not None:
        return row[key]
    first, _, rest = path.partition(".")
    key = find_name(row, first, place)
    return _MISSING if key is None else _value(row[key], rest, place)


def _as_text(value: Any, depth: int = 0) -> str | None:
    """A list gives a line for each item, and a turn of a chat its role and then its content."""
    if isinstance(value, str) or depth > 4:
        return value if isinstance(value, str) else None
    if isinstance(value, list):
        items = [_as_text(item, depth + 1) for item in value if item is not None]
        return None if None in items else "\n".join(filter(None, items))
    if isinstance(value, dict):
        for role, content in _TURN_KEYS:
            if isinstance(value.get(role), str) and (content in value or "tool_calls" in value):
                said = _as_text(value.get(content) or "", depth + 1)
                return None if said is None else f"{value[role]}: {said}"
        if depth > 1 and "type" in value:  # A part of a turn, which may be a picture.
            return _as_text(value.get("text") or "", depth + 1)
    return None

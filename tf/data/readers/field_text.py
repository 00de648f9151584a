"""From the fields of a table's record to text: paths into nested values, lists and chats."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...system.errors import UserError
from ...tokenization.token_ids import ids_as_text, is_id_sequence, parse_ids
from .record import BadCell

MISSING: Any = object()  # The value of a field that a record lacks. None is JSON's null.

_MAX_DEPTH = 12
_MAX_LISTED_CHARACTERS = 200
# The keys under which a turn of a chat has its reasoning, and what it says.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_KEYS = ("content", "value", "text")


def listed(names: Iterable[str]) -> str:
    """Returns the first of `names`, quoted, as a list that is short enough for a message."""
    quoted: list[str] = []
    for name in dict.fromkeys(names):
        if sum(map(len, quoted)) > _MAX_LISTED_CHARACTERS:
            quoted.append("...")
            break
        quoted.append(f"{name!r:.60}")
    return ", ".join(quoted) or "none"


def find_name(names: Iterable[str], wanted: str, place: str) -> str | None:
    """Returns the one of `names` that is `wanted`, if need be in another letter case."""
    alike = [name for name in names if name.strip().casefold() == wanted.casefold()]
    if wanted in alike:
        return wanted
    if len(alike) > 1:
        raise UserError(f"{place} has {len(alike)} columns named {wanted!r}. Rename all but one.")
    return alike[0] if alike else None


def value_at(value: Any, path: str, place: str) -> Any:
    """Returns what a name or a dotted path stands for, or MISSING.

    `answers.0.text` is in the first item of a list, and `answers.text` is a list from all items.
    """
    first, _, rest = path.partition(".")
    if isinstance(value, list):
        if not first.isdecimal():
            return _values_in_items(value, path, place)
        value = {str(number): item for number, item in enumerate(value)}
    if not isinstance(value, dict):
        return None if value is None else MISSING

    name = path if path in value else find_name(value, path, place)
    if name is not None:
        if isinstance(value[name], BadCell):
            raise UserError(f"{place} {value[name].problem}")
        return value[name]
    name = find_name(value, first, place)
    return MISSING if name is None else value_at(value[name], rest, place)


def _values_in_items(items: list[Any], path: str, place: str) -> Any:
    if not items:
        return None
    values = (value_at(item, path, place) for item in items if isinstance(item, dict))
    return [value for value in values if value is not MISSING] or MISSING


def is_null(value: Any) -> bool:
    """Returns whether a value is missing or null. pandas writes null as NaN."""
    return value is MISSING or value is None or (isinstance(value, float) and value != value)


def text_of_fields(
    fields: Mapping[str, Any], paths: Sequence[str], place: str
) -> tuple[str | None, bool]:
    """Returns the values at `paths`, each on a line of its own, and whether they are token ids.

    The text is None if all values are missing or null.
    """
    texts = []
    id_count = 0
    for path in paths:
        value = value_at(fields, path, place)
        if is_null(value):
            continue
        if is_id_sequence(value) or path.casefold() == "input_ids":
            texts.append(ids_as_text(value if is_id_sequence(value) else parse_ids(value), place))
            id_count += 1
            continue
        text = str(value) if type(value) in (int, float) else value_as_text(value)
        if text is None:
            raise UserError(
                f"{place} has no text in {path!r}, but a value of type {type(value).__name__}. Make"
                " that a string, or name another field with --text_field. It has"
                f" {listed(path for path, _ in leaves(fields))}."
            )
        require_whole_characters(text, place)
        texts.append(text)
    if id_count and id_count < sum(map(bool, texts)):
        raise UserError(
            f"{place} has both token ids and text in {listed(paths)}. Give --text_field only"
            " columns of one kind."
        )
    return ("\n".join(filter(None, texts)) if texts else None), id_count > 0


def require_whole_characters(text: str, place: str) -> None:
    """Refuses a lone surrogate, which JSON can spell but which is no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise UserError(f"{place} has half a character, {half}. Fix or remove it.") from None


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yields the dotted path of each value within a record's fields, and the value as text."""
    text = value_as_text(value) if depth else None
    if text is not None:
        yield path, text
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if depth else key, depth + 1)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for item in value:
            yield from leaves(item, path, depth + 1)
    elif not (is_null(value) or isinstance(value, BadCell | dict | list)):
        yield path, str(value)


def value_as_text(value: Any, depth: int = 0) -> str | None:
    """Returns the text of a string, a list or a turn of a chat. Any other value gives None."""
    if isinstance(value, str):
        return value
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, list):
        return _list_as_text(value, depth)
    if isinstance(value, dict):
        return _turn_as_text(value, depth)
    return None


def _list_as_text(items: list[Any], depth: int) -> str | None:
    """Returns a line for each item, unless the items are the parts of one formatted line."""
    if _is_formatted_text(items):
        return "".join(item if isinstance(item, str) else item["text"] for item in items)
    texts = [value_as_text(item, depth + 1) for item in items if item is not None]
    return None if None in texts else "\n".join(filter(None, texts))


def _is_formatted_text(items: list[Any]) -> bool:
    """Recognizes `["Let ", {"type": "bold", "text": "us"}, " go"]`, as chat exports write it."""
    spans = [item for item in items if not isinstance(item, str)]
    if not (spans and all(map(_is_span, spans))):
        return False
    # The parts of a chat's turn look alike, but have the type `text` and are separate paragraphs.
    return len(spans) < len(items) or any(not span["type"].endswith("text") for span in spans)


def _is_span(item: Any) -> bool:
    """A span has a type, a text, and perhaps one more field such as a link's address."""
    if not isinstance(item, dict) or len(item) > 3:
        return False
    return isinstance(item.get("type"), str) and isinstance(item.get("text"), str)


def _turn_as_text(turn: dict[str, Any], depth: int) -> str | None:
    """Returns `role: content` for a turn of a chat, and the content alone for a part of a turn."""
    role = turn.get("role") or ("value" in turn and turn.get("from"))
    is_turn = isinstance(role, str) and bool(turn.keys() & {*_CONTENT_KEYS, "tool_calls"})
    is_part_of_turn = depth > 1 and "type" in turn  # A picture is such a part, without text.
    if not (is_turn or is_part_of_turn):
        return None
    said = value_as_text(_all_that_is_said(turn), depth + 1)
    return f"{role}: {said}" if is_turn and said is not None else said


def _all_that_is_said(turn: dict[str, Any]) -> list[Any]:
    """Returns a turn's reasoning, its content, and its calls of tools as JSON."""
    reasoning = [turn[key] for key in _REASONING_KEYS if isinstance(turn.get(key), str)]
    content = [turn[key] for key in _CONTENT_KEYS if turn.get(key)]
    calls = [turn.get("tool_calls"), turn.get("function_call"), turn if "input" in turn else None]
    calls_as_json = [json.dumps(call, ensure_ascii=False, default=str) for call in calls if call]
    return [*reasoning[:1], *content[:1], *calls_as_json]

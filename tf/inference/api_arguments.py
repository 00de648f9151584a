"""Checks the arguments of the Python API, so that a wrong one gets a message that names it."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..system.errors import UserError
from ..system.text_files import MAX_SCORED_LENGTH


def checked_path(value: Any, name: str) -> str:
    """Returns a path as a string, with a leading ~ expanded."""
    with contextlib.suppress(TypeError, RuntimeError):
        text = os.fsdecode(value)
        if "\0" not in text:
            return str(Path(text).expanduser()) if text else ""
    raise UserError(f"{name} must be the path of a folder or a file, not {value!r:.40}.")


def checked_text(value: Any, name: str) -> str:
    """Returns `value` if it is a string that is short enough to tokenize at once."""
    if not isinstance(value, str):
        raise UserError(f"{name} must be a string, not {value!r:.40} ({type(value).__name__}).")
    if len(value) > MAX_SCORED_LENGTH:
        raise UserError(
            f"{name} has {len(value):,} characters, and the limit is {MAX_SCORED_LENGTH:,}."
            " Give it to a `Model.reader()` in parts."
        )
    return value


def checked_texts(value: Any, name: str) -> tuple[list[str], bool]:
    """Returns one text or several as a list, and whether there was just one, outside any list."""
    if isinstance(value, str | bytes | bytearray | Mapping) or not np.iterable(value):
        return [checked_text(value, name)], True
    return [checked_text(item, f"{name}[{index}]") for index, item in enumerate(value)], False


def is_whole_number(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def require_known_options(options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise UserError(f"There is no option {name}. The options are {', '.join(known)}.")


def without_none(**options: Any) -> dict[str, Any]:
    """Returns the options that were given."""
    return {name: value for name, value in options.items() if value is not None}

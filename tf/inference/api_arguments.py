"""Checks the arguments of the Python API, so that a wrong one gets a message that names it."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..system.errors import UserError
from ..system.text_files import MAX_SCORED_LENGTH
from ..tokenization.token_ids import checked_ids, is_id_sequence, require_known_ids
from ..vocabulary import Vocabulary
from .scored_texts import Text
from .text_model import Prefix


def checked_path(value: Any, name: str) -> str:
    """Returns a path as a string, with a leading ~ expanded."""
    with contextlib.suppress(TypeError, RuntimeError):
        text = os.fsdecode(value)
        if "\0" not in text:
            return str(Path(text).expanduser()) if text else ""
    raise UserError(f"{name} must be the path of a folder or a file, not {value!r:.40}.")


class TextArguments:
    """Converts between the API's texts and the strings that a model reads and writes.

    For a model of text, they are the same. For a model of token ids, the API takes and returns
    lists of integers, and the model's strings are those numbers with spaces between them.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.are_ids = vocabulary.holds_ids

    def one(self, value: Any, name: str) -> str:
        """Returns the argument `name` as a string that is short enough to tokenize at once."""
        text = self._ids_as_text(value, name) if self.are_ids else value
        if not isinstance(text, str):
            raise UserError(f"{name} must be a string, not {value!r:.40} ({type(value).__name__}).")
        if len(text) > MAX_SCORED_LENGTH:
            raise UserError(
                f"{name} has {len(text):,} characters, and the limit is {MAX_SCORED_LENGTH:,}."
                " Give it to a `Model.reader()` in parts."
            )
        return text

    def one_or_several(self, value: Any, name: str) -> tuple[list[str], bool]:
        """Returns a list of strings, and whether the argument was a single text and not a list."""
        if self.is_single(value):
            return [self.one(value, name)], True
        return [self.one(item, f"{name}[{index}]") for index, item in enumerate(value)], False

    def is_single(self, value: Any) -> bool:
        if self.are_ids and (isinstance(value, range) or is_id_sequence(value)):
            return True
        return isinstance(value, str | bytes | bytearray | Mapping) or not np.iterable(value)

    def stop_strings(self, stop: Any) -> tuple[str, ...]:
        """Returns the option `stop`. For token ids, it is one id, or a list of ids or sequences."""
        if stop is None:
            return ()
        if self.are_ids and not isinstance(stop, str):
            stops = stop if np.iterable(stop) else [stop]
            stop = [[item] if is_whole_number(item) else item for item in stops]
        return tuple(self.one_or_several(stop, "stop")[0])

    def to_score(self, text: str, context: str | Prefix = "") -> Text:
        """Returns what scoring reads. Token ids have no line ends, so they are a record."""
        return Text(text, context, line_end="" if self.are_ids else "\n")

    def with_own_tokens(self, pairs: Iterable[tuple[str, float]]) -> list[tuple[Any, float]]:
        """Returns pairs of a token and a value, in which token ids are integers.

        The end-of-document token is none of the user's ids, so it keeps its name.
        """
        if not self.are_ids:
            return list(pairs)
        return [(int(token) if token.isdecimal() else token, value) for token, value in pairs]

    def _ids_as_text(self, value: Any, name: str) -> str:
        if isinstance(value, str):  # As on the command line.
            words = value.split()
        elif isinstance(value, list | tuple | range) or np.ndim(value) == 1:
            words = list(map(str, checked_ids(value, name)))
        else:
            raise UserError(f"{name} must be a list of token ids, not {value!r:.40}.")
        text = " ".join(words)
        require_known_ids(text, self._vocabulary.ids, name)
        return text


def is_whole_number(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def require_known_options(options: Mapping[str, Any], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise UserError(f"There is no option {name}. The options are {', '.join(known)}.")


def without_none(**options: Any) -> dict[str, Any]:
    """Returns the options that were given."""
    return {name: value for name, value in options.items() if value is not None}

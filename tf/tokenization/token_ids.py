"""Token ids from a user's own tokenizer.

On their way through the corpus they are text: decimal numbers with white space between them. So
documents, splits, overlap and `preview` work for them as they do for any other text.
"""

import re
import reprlib
from collections.abc import Container
from typing import Any

import numpy as np

from ..system.errors import UserError

MAX_TOKEN_ID = 2**21 - 1  # A model has a row of weights for each id up to the largest.

_IDS_ON_A_LINE = 32  # Long documents are cut into blocks at line ends.
_ITEM_OF_A_LIST = re.compile(r"""[^\s,'"\[\]]+""")
_WHOLE_NUMBER = re.compile(r"(\d{1,18})(\.0*)?")


def is_id_sequence(value: Any) -> bool:
    """Returns whether `value` is a list, a tuple or an array that starts with a whole number."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    if not (isinstance(value, list | tuple) and value):
        return False
    return isinstance(value[0], int | np.integer) and not isinstance(value[0], bool)


def parse_ids(value: Any) -> list[int | str]:
    """Returns the ids in a list that was saved as text, as in CSV, or with strings or floats.

    An item that is no whole number stays a string, for `checked_ids` to refuse.
    """
    ids: list[int | str] = []
    for item in _ITEM_OF_A_LIST.findall(str(value)):
        number = _WHOLE_NUMBER.fullmatch(item)
        ids.append(int(number[1]) if number else item)
    return ids


def checked_ids(values: Any, place: str) -> list[int]:
    """Returns `values` as a list, if all are ids. `place` starts the message if they are not."""
    ids = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) <= MAX_TOKEN_ID:
        return ids
    for id in ids:
        is_whole_number = isinstance(id, int | np.integer) and not isinstance(id, bool)
        if not (is_whole_number and 0 <= id <= MAX_TOKEN_ID):
            raise UserError(
                f"{place} has {reprlib.repr(id)} among its token ids. An id is a whole number from"
                f" 0 to {MAX_TOKEN_ID:,}. Remove any padding, and number the tokens from 0."
            )
    return [int(id) for id in ids]


def ids_as_text(values: Any, place: str) -> str:
    """Checks a sequence of ids, and returns it as lines of numbers."""
    words = list(map(str, checked_ids(values, place)))
    starts = range(0, len(words), _IDS_ON_A_LINE)
    return "\n".join(" ".join(words[start : start + _IDS_ON_A_LINE]) for start in starts)


def require_known_ids(text: str, known: Container[str], place: str) -> None:
    """Refuses a text for a model of token ids, unless each of its words is one of `known`."""
    for word in text.split():
        if word not in known:
            raise UserError(
                f"{place} has {word!r:.40}, which is not one of the model's token ids. Give ids"
                " with spaces between them, from 0 to below the size of the vocabulary. `info`"
                " shows that size."
            )


def text_as_ids(text: str) -> list[int]:
    """Returns the ids in a text of numbers, such as a model of token ids generates."""
    return [int(word) for word in text.split()]

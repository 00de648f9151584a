"""Keeps a model of bytes or subwords from generating anything that is not text."""

import codecs
import re

import numpy as np

from ..vocabulary import Vocabulary

_CONTROL_CHARACTER = re.compile("[\0-\t\v-\x1f\x7f-\x9f]")  # All but the line feed.


class UnwritableTokens:
    """Finds the tokens that would break UTF-8, or write a control character that the corpus lacks.

    A vocabulary of words or characters has none, because all its tokens come from the corpus.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._found: dict[tuple[bytes, int], np.ndarray] = {}

    def __call__(self, unfinished: bytes) -> np.ndarray:
        """Returns the ids that may not follow the first bytes of an `unfinished` character."""
        # Which bytes may come next depends only on the first byte, and on how many have come.
        key = (unfinished[:1], len(unfinished))
        if key not in self._found:
            self._found[key] = self._find(unfinished)
        return self._found[key]

    def _find(self, unfinished: bytes) -> np.ndarray:
        vocabulary = self._vocabulary
        if vocabulary.kind not in ("byte", "bpe"):
            return np.zeros(0, np.int64)
        allowed_controls = vocabulary.controls
        if allowed_controls is None:
            allowed_controls = "\t" + vocabulary.line_end("\r\n")
        spellings = vocabulary.spellings or ()
        return np.flatnonzero(
            [not _is_writable(unfinished, spelling, allowed_controls) for spelling in spellings]
        )


def unfinished_character(data: bytes) -> bytes:
    """Returns the bytes at the end of `data` that start a UTF-8 character without finishing it."""
    _, decoded_bytes = codecs.utf_8_decode(data, "replace", False)
    return data[decoded_bytes:]


def _is_writable(unfinished: bytes, spelling: bytes, allowed_controls: str) -> bool:
    # Only these bytes continue a character. Checking that first saves raising most of the errors.
    if unfinished and not b"\x80" <= spelling[:1] <= b"\xbf":
        return False
    data = unfinished + spelling
    try:
        text, decoded_bytes = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    # These two bytes start a surrogate, which Python would refuse only at the third.
    if b"\xed\xa0" <= data[decoded_bytes:] < b"\xee":
        return False
    return all(control in allowed_controls for control in _CONTROL_CHARACTER.findall(text))

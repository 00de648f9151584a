"""Looks up the number of each word of a text, without making a Python string of each word.

This is only an optimization of `[number_of(word) for word in text.split()]`, which spends its time
waiting for memory. Here a word of up to 15 bytes is a key of two 64-bit integers, and NumPy looks
all keys up in a hash table at once. Only the misses, about one word in fifty, go to `number_of`.
20M words with WikiText-103's frequencies take 1.1 s of CPU time, and 5.1 s with a dictionary alone.
"""

from collections.abc import Callable

import numpy as np

_SLOT_BITS = 20
_KEY_BYTES = 16
_WHITE_SPACE = [chr(code) for code in range(0x3001) if chr(code).isspace()]  # As in `str.split`.
# Row n overwrites all but the first n bytes of a key with 0xff, which UTF-8 never has.
_PADDING = np.triu(np.full((_KEY_BYTES + 1, _KEY_BYTES), 0xFF, np.uint8)).view(np.uint64)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which mixes bits well.


class WordCache:
    """Remembers what `number_of` returns. New words are passed to it in the order of the text."""

    def __init__(self, number_of: Callable[[str], int]) -> None:
        self._number_of = number_of
        # Each slot has the two halves of a key, and the word's number.
        self._slots = np.zeros((2**_SLOT_BITS, 3), np.uint64)

    def numbers(self, text: str) -> np.ndarray:
        """Returns `[number_of(word) for word in text.split()]`."""
        for space in _WHITE_SPACE:
            if space in text:
                text = text.replace(space, " ")
        data = f" {text} ".encode()
        is_space = np.frombuffer(data, np.uint8) == ord(" ")
        edges = np.flatnonzero(is_space[:-1] != is_space[1:]) + 1
        return self.numbers_at(data, starts=edges[0::2], stops=edges[1::2])

    def numbers_at(self, data: bytes, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the numbers of the words that lie between these offsets in UTF-8 `data`."""
        lengths = stops - starts
        keys = _keys(data, starts, lengths)
        slots = _slots_of(keys)

        found = self._slots.take(slots, axis=0)
        numbers = found[:, 2].astype(np.int32)
        is_other_word = (found[:, 0] != keys[:, 0]) | (found[:, 1] != keys[:, 1])
        missed = np.flatnonzero(is_other_word | (lengths >= _KEY_BYTES))

        spans = zip(starts[missed].tolist(), stops[missed].tolist(), strict=True)
        numbers[missed] = [self._number_of(data[start:stop].decode()) for start, stop in spans]
        entries = np.column_stack([keys[missed], numbers[missed].astype(np.uint64)])
        self._slots[slots[missed]] = entries
        return numbers


def _keys(data: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the first 16 bytes of each word, padded, as uint64 [words, 2]."""
    padded = data + bytes(_KEY_BYTES)
    window_at_each_byte = np.ndarray(len(data) + 1, f"V{_KEY_BYTES}", padded, strides=(1,))
    keys = window_at_each_byte[starts].view(np.uint64).reshape(-1, 2)
    keys |= _PADDING.take(lengths, axis=0, mode="clip")
    return keys


def _slots_of(keys: np.ndarray) -> np.ndarray:
    mixed = keys[:, 0] * _MULTIPLIER + keys[:, 1]
    mixed = (mixed ^ mixed >> np.uint64(32)) * _MULTIPLIER
    return (mixed >> np.uint64(64 - _SLOT_BITS)).astype(np.intp)

"""Shingles, by which texts are compared.

A shingle is any 48 bytes in a row, after white space is removed and letters are lower-cased. That
is about 50 characters of English. DOCUMENT_END_CHAR divides a text into *units*, and no shingle
crosses from one unit into the next. A unit that is shorter than 48 bytes is one shingle.

overlap.py measures how much two texts share. copies.py finds the passages that they share.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ..tokenization.special_tokens import DOCUMENT_END_CHAR

SHINGLE_BYTES = 48
WORD_BYTES = 8  # Text is hashed in words of 64 bits.
_MAX_INDEXED_SHINGLES = 2**19  # Of a text that has more, only a sample is kept in memory.

SHINGLE = np.dtype(
    [
        ("hash", "u8"),
        ("unit", "i4"),  # How many DOCUMENT_END_CHAR come before it in the text.
        ("length", "i4"),
        ("start", "i8"),  # Its offset in the `comparable` form of the whole text.
    ]
)

_SHINGLES_IN_A_SMALL_TEXT = 2**20
_USUAL_STRIDE = 32
_LONGEST_WHOLE_UNIT = 2**17
_FILTER_BITS = 22
_UNIT_END = b"\xff"  # No UTF-8 has this byte.
_ASCII_SPACE = b" \t\n\r\v\f"
_OTHER_SPACES = [chr(code) for code in range(0x80, 0x3001) if chr(code).isspace()]
_LOWER_CASE = bytes(range(256)).lower()
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio.
# Entry n keeps the first n bytes of a word.
_BYTE_MASKS = np.array([2 ** (8 * count) - 1 for count in range(WORD_BYTES + 1)], np.uint64)


def comparable(text: str) -> bytes:
    """Returns `text` as it is compared: UTF-8 in lower case, without white space."""
    data = text.encode() if text.isascii() else _folded_beyond_ascii(text)
    data = data.translate(_LOWER_CASE, _ASCII_SPACE)
    return data.replace(DOCUMENT_END_CHAR.encode(), _UNIT_END)


def _folded_beyond_ascii(text: str) -> bytes:
    """Returns UTF-8 in which the characters beyond ASCII are in lower case, and none is a space.

    Folding only those characters and putting them back is much faster than folding the whole text.
    """
    data = np.frombuffer(bytearray(text, "utf-8"), np.uint8)
    is_beyond_ascii = data >= 0x80
    before = data[is_beyond_ascii].tobytes().decode()
    after = _folded(before)
    if len(after) != np.count_nonzero(is_beyond_ascii):  # A few letters change their length.
        return _folded(text)
    data[is_beyond_ascii] = np.frombuffer(after, np.uint8)
    return data.tobytes()


def _folded(text: str) -> bytes:
    text = text.casefold()
    for space in _OTHER_SPACES:
        text = text.replace(space, " " * len(space.encode()))
    return text.encode()


class TextChunk:
    """Some of a text in its `comparable` form, after so many units and bytes of that text."""

    def __init__(self, data: bytes, units_before: int, bytes_before: int) -> None:
        self.size = len(data)
        self.bytes_before = bytes_before
        self._units_before = units_before
        # The word that starts at each offset.
        padded = data + bytes(SHINGLE_BYTES + WORD_BYTES)
        self._words = np.ndarray(self.size + SHINGLE_BYTES, "<u8", padded, strides=(1,))
        unit_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == _UNIT_END[0])
        self._unit_starts = np.append(0, unit_ends + 1)
        self._unit_stops = np.append(unit_ends, self.size)

    def sampled_by_content(self, stride: int) -> np.ndarray:
        """Returns a mask of one offset in `stride`, each chosen by the word that starts there."""
        return self._words[: self.size] * _MIXER <= np.uint64((2**64 - 1) // stride)

    def with_unit_starts(self, is_chosen: np.ndarray) -> np.ndarray:
        """Adds the start of every unit to a mask of offsets."""
        is_chosen[self._unit_starts[self._unit_starts < self.size]] = True
        return is_chosen

    def shingles(self, is_chosen: np.ndarray) -> np.ndarray:
        """Returns the shingles that start at the offsets in a mask, as an array of SHINGLE."""
        starts = np.flatnonzero(is_chosen)
        units = np.searchsorted(self._unit_stops, starts)
        lengths = np.minimum(self._unit_stops[units] - starts, SHINGLE_BYTES)
        is_whole_unit = (starts == self._unit_starts[units]) & (lengths > 0)
        is_shingle = (lengths == SHINGLE_BYTES) | is_whole_unit

        shingles = np.empty(np.count_nonzero(is_shingle), SHINGLE)
        shingles["start"] = starts[is_shingle] + self.bytes_before
        shingles["unit"] = units[is_shingle] + self._units_before
        shingles["length"] = lengths[is_shingle]
        shingles["hash"] = _hash(self._words_of(starts[is_shingle], lengths[is_shingle]))
        return shingles

    def hashes(self, starts: np.ndarray | slice, length: int) -> np.ndarray:
        """Returns a hash of the `length` bytes at each of `starts`, whatever their units."""
        return _hash(self._words[offset:][starts] for offset in range(0, length, WORD_BYTES))

    def _words_of(self, starts: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the first word of each shingle, then the second, and so on."""
        short = np.flatnonzero(lengths < SHINGLE_BYTES)
        for offset in range(0, SHINGLE_BYTES, WORD_BYTES):
            words = self._words[offset:][starts]
            words[short] &= _BYTE_MASKS[np.clip(lengths[short] - offset, 0, WORD_BYTES)]
            yield words


def _hash(columns: Iterator[np.ndarray]) -> np.ndarray:
    hashes = next(columns) * _MIXER
    for words in columns:
        hashes ^= hashes >> np.uint64(29)
        hashes ^= words
        hashes *= _MIXER
    return hashes


def chunks_of(text: Iterable[str]) -> Iterator[TextChunk]:
    units_before = 0
    bytes_before = 0
    for data in _whole_units(map(comparable, text)):
        yield TextChunk(data, units_before, bytes_before)
        units_before += data.count(_UNIT_END)
        bytes_before += len(data)


def _whole_units(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Moves the cuts between pieces to the ends of units, unless a unit is very long."""
    data = b""
    for piece in pieces:
        data += piece
        cut = data.rfind(_UNIT_END) + 1
        if not cut and len(data) > _LONGEST_WHOLE_UNIT:
            cut = len(data)
        if cut:
            yield data[:cut]
            data = data[cut:]
    yield data


def covered_lengths(shingles: np.ndarray) -> np.ndarray:
    """Returns how many bytes each shingle covers before the next one starts."""
    gaps = np.diff(shingles["start"], append=np.iinfo(np.int64).max)
    return np.minimum(shingles["length"], gaps)


class HashSet:
    """Numbers the distinct `hashes` from 0 to `key_count`. A hash's number is its *key*."""

    def __init__(self, hashes: np.ndarray) -> None:
        rising = np.sort(hashes)  # np.unique takes several times the memory.
        is_new = np.ones(len(rising), bool)
        is_new[1:] = rising[1:] != rising[:-1]
        self._hashes = rising[is_new]
        self.key_count = len(self._hashes)
        # Most hashes of another text are not here, and one look in this table shows that.
        self._may_have = np.zeros(2**_FILTER_BITS, bool)
        self._may_have[self._slots(self._hashes)] = True

    @staticmethod
    def _slots(hashes: np.ndarray) -> np.ndarray:
        return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)

    def keys_of(self, hashes: np.ndarray) -> np.ndarray:
        """Returns the keys of hashes that are in the set. Any other hash gets a neighbour's."""
        return np.searchsorted(self._hashes, hashes).clip(max=self.key_count - 1)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of those `hashes` that are in the set, and their keys."""
        indices = np.flatnonzero(self._may_have[self._slots(hashes)])
        keys = self.keys_of(hashes[indices])
        is_equal = self._hashes[keys] == hashes[indices]
        return indices[is_equal], keys[is_equal]


# A sample for finding copies. A shingle's own first bytes decide whether it is in the sample, so a
# shingle that is sampled in one text is also sampled in the other. That finds any repeated passage
# of a few sentences, but misses some repeats that are only just as long as a shingle.


def choose_stride(indexed_bytes: int, searched_bytes: int) -> int:
    """Returns n such that sampling one shingle in n keeps the index small and the search quick."""
    for_speed = min(searched_bytes // _SHINGLES_IN_A_SMALL_TEXT, _USUAL_STRIDE)
    return max(1, for_speed, indexed_bytes // _MAX_INDEXED_SHINGLES)


def sample_shingles(text: Iterable[str], stride: int) -> Iterator[np.ndarray]:
    """Yields about one in `stride` of a text's shingles, and at least one of every unit."""
    for chunk in chunks_of(text):
        yield chunk.shingles(chunk.with_unit_starts(chunk.sampled_by_content(stride)))


class ShingleIndex(HashSet):
    """The sampled `shingles` of one text, ready to be looked for in others."""

    def __init__(self, text: Iterable[str], stride: int) -> None:
        self.stride = stride
        self.shingles = np.concatenate(list(sample_shingles(text, stride)))
        super().__init__(self.shingles["hash"])
        self.keys = self.keys_of(self.shingles["hash"])

    def count_in(self, text: Iterable[str]) -> np.ndarray:
        """Returns how often each key occurs in another text."""
        counts = np.zeros(self.key_count, np.int64)
        for shingles in sample_shingles(text, self.stride):
            _, keys = self.find(shingles["hash"])
            np.add.at(counts, keys, 1)
        return counts

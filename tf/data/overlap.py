"""Overlap: the fraction of held-out text that also occurs in the training text.

Texts are compared by their shingles. A shingle is any 48 bytes in a row, after white space is
removed and letters are lower-cased. That is about 50 characters of English. A document that is
shorter than a shingle is compared whole. The overlap is the fraction of the held-out bytes that lie
in a shingle which the training text has.

Only a sample of the shingles is used in a large text. A shingle's own first bytes decide whether it
is in the sample, so a shingle that is sampled in one text is also sampled in the other. The sample
finds any repeated passage of a few sentences, but misses some repeats that are only just as long as
a shingle. So where a text has many stock phrases, the overlap comes out a few points too low.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ..tokenization.special_tokens import DOCUMENT_END_CHAR

MAX_OVERLAP = 0.1  # What a held-out split should stay under.
SHINGLE_BYTES = 48

SHINGLE = np.dtype(
    [
        ("hash", "u8"),
        ("unit", "i4"),  # How many DOCUMENT_END_CHAR come before it in the text.
        ("length", "i4"),
        ("start", "i8"),  # Its offset in the `comparable` form of the whole text.
    ]
)

_MAX_INDEXED_SHINGLES = 2**19
_SHINGLES_IN_A_SMALL_TEXT = 2**20
_USUAL_STRIDE = 32
_LONGEST_WHOLE_UNIT = 2**17
_FILTER_BITS = 22
_WORD_BYTES = 8
_UNIT_END = b"\xff"  # No UTF-8 has this byte.
_ASCII_SPACE = b" \t\n\r\v\f"
_OTHER_SPACES = [chr(code) for code in range(0x80, 0x3001) if chr(code).isspace()]
_LOWER_CASE = bytes(range(256)).lower()
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio.


def choose_stride(indexed_bytes: int, searched_bytes: int) -> int:
    """Returns n such that sampling one shingle in n keeps the index small and the search quick."""
    for_speed = min(searched_bytes // _SHINGLES_IN_A_SMALL_TEXT, _USUAL_STRIDE)
    return max(1, for_speed, indexed_bytes // _MAX_INDEXED_SHINGLES)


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


def find_shingles(text: Iterable[str], stride: int) -> Iterator[np.ndarray]:
    """Yields about one in `stride` of a text's shingles, as arrays of SHINGLE.

    DOCUMENT_END_CHAR divides the text into units, and no shingle crosses from one into the next.
    """
    units_before = 0
    bytes_before = 0
    for data in _whole_units(map(comparable, text)):
        shingles = _shingles_in(data, stride)
        shingles["unit"] += units_before
        shingles["start"] += bytes_before
        yield shingles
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


def _shingles_in(data: bytes, stride: int) -> np.ndarray:
    # The 8 bytes that start at each offset, as one number.
    words = np.ndarray(
        len(data) + SHINGLE_BYTES, "<u8", data + bytes(SHINGLE_BYTES + 8), strides=(1,)
    )
    unit_stops = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) == 0xFF), len(data))
    unit_starts = np.append(0, unit_stops[:-1] + 1)

    is_sampled = words[: len(data)] * _MIXER <= np.uint64((2**64 - 1) // stride)
    is_sampled[unit_starts[unit_starts < len(data)]] = True  # So that every unit has a shingle.
    starts = np.flatnonzero(is_sampled)
    units = np.searchsorted(unit_stops, starts)
    lengths = np.minimum(unit_stops[units] - starts, SHINGLE_BYTES)
    is_shingle = (lengths == SHINGLE_BYTES) | ((starts == unit_starts[units]) & (lengths > 0))

    shingles = np.empty(np.count_nonzero(is_shingle), SHINGLE)
    shingles["start"] = starts[is_shingle]
    shingles["unit"] = units[is_shingle]
    shingles["length"] = lengths[is_shingle]
    shingles["hash"] = _hashes(words, starts[is_shingle], lengths[is_shingle])
    return shingles


def _hashes(words: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    # Row n of the masks keeps the first n bytes of a word.
    masks = np.array([2 ** (8 * count) - 1 for count in range(_WORD_BYTES + 1)], np.uint64)
    short = np.flatnonzero(lengths < SHINGLE_BYTES)
    hashes = np.zeros(len(starts), np.uint64)
    for offset in range(0, SHINGLE_BYTES, _WORD_BYTES):
        word = words[starts + offset]
        word[short] &= masks[np.clip(lengths[short] - offset, 0, _WORD_BYTES)]
        hashes = (hashes ^ word) * _MIXER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _covered_bytes(shingles: np.ndarray) -> np.ndarray:
    """Returns the bytes that each shingle adds to those that the shingles after it cover."""
    gaps = np.diff(shingles["start"], append=np.iinfo(np.int64).max)
    return np.minimum(shingles["length"], gaps)


def covered_fraction(shingles: np.ndarray, chosen: np.ndarray) -> float:
    """Returns the fraction of the text of `shingles` that lies in the `chosen` ones, a mask."""
    return float(_covered_bytes(shingles[chosen]).sum() / max(1, _covered_bytes(shingles).sum()))


def covered_fraction_of_each(
    shingles: np.ndarray, chosen: np.ndarray, unit_count: int
) -> np.ndarray:
    """Returns `covered_fraction` for each unit of a text."""
    covered = np.bincount(shingles["unit"][chosen], _covered_bytes(shingles[chosen]), unit_count)
    total = np.bincount(shingles["unit"], _covered_bytes(shingles), unit_count)
    return np.asarray(covered / np.maximum(total, 1))


class ShingleIndex:
    """The shingles of one text, ready to be looked for in others.

    Equal shingles share a key, from 0 to `key_count`. `keys` has the key of each of `shingles`.
    """

    def __init__(self, text: Iterable[str], stride: int) -> None:
        self.stride = stride
        self.shingles = np.concatenate(list(find_shingles(text, stride)))
        self._hashes, self.keys = np.unique(self.shingles["hash"], return_inverse=True)
        self.key_count = len(self._hashes)
        # Most shingles of another text are not here, and one look in this table shows that.
        self._may_have = np.zeros(2**_FILTER_BITS, bool)
        self._may_have[self._slots(self._hashes)] = True

    @staticmethod
    def _slots(hashes: np.ndarray) -> np.ndarray:
        return (hashes >> np.uint64(64 - _FILTER_BITS)).astype(np.intp)

    def match(self, other_shingles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of those `other_shingles` that this text has too, and their keys."""
        indices = np.flatnonzero(self._may_have[self._slots(other_shingles["hash"])])
        hashes = other_shingles["hash"][indices]
        keys = np.searchsorted(self._hashes, hashes).clip(max=self.key_count - 1)
        is_equal = self._hashes[keys] == hashes
        return indices[is_equal], keys[is_equal]

    def count_in(self, text: Iterable[str]) -> np.ndarray:
        """Returns how often each key occurs in another text."""
        return count_shingles({"": self}, text)[""]

    def overlap(self, counts: np.ndarray) -> float:
        """Returns the fraction of this text that is in the text which `counts` were made in."""
        return covered_fraction(self.shingles, counts[self.keys] > 0)


def count_shingles(
    indexes: Mapping[str, ShingleIndex], text: Iterable[str]
) -> dict[str, np.ndarray]:
    """Returns `count_in(text)` for several indexes of one stride, but reads the text only once."""
    counts = {name: np.zeros(index.key_count, np.int64) for name, index in indexes.items()}
    [stride] = {index.stride for index in indexes.values()}
    for shingles in find_shingles(text, stride):
        for name, index in indexes.items():
            np.add.at(counts[name], index.match(shingles)[1], 1)
    return counts


def measure_overlap(
    held_out: Mapping[str, Iterable[str]], train: Iterable[str], stride: int
) -> dict[str, float]:
    """Returns the overlap of each `held_out` text with the training text."""
    indexes = {split: ShingleIndex(text, stride) for split, text in held_out.items()}
    counts = count_shingles(indexes, train)
    return {split: round(index.overlap(counts[split]), 4) for split, index in indexes.items()}

"""Which blocks hold the same text, however it is cut, spaced, accented or marked up.

Two kinds of piece are compared: passages, which survive new line ends, and lines, which survive a
new order and are all that a short record has. A speaker's name, a number in front and a link are
taken for lines of their own.
"""

import functools
import html
import itertools
import re
import string
import unicodedata
from collections.abc import Iterator

import numpy as np

from ..tokenization.pieces import MARK
from .documents import Documents

MIXERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, 9, dtype=np.uint64)

_Chosen = tuple[Documents, np.ndarray, np.ndarray]  # Their blocks, and a mask of those.
_PASSAGE, _LINE = 64, 20  # As many bytes in common are a copy, and no chance.
# What train has more often is a template or a stock phrase, and tells nothing.
_MOST_OF_A_PASSAGE, _MOST_OF_A_LINE = 50, 10
_SIGNS = f" \t{string.punctuation}".replace(":", "").encode()
_TAG, _ENTITY = re.compile(r"</?[a-zA-Z][^<>\n]{0,200}>"), re.compile(r"&#?\w{1,10};")
_LINE_NUMBER = re.compile(rb"\n[0-9][0-9:]*(?=[^0-9:\r\n])")


class Overlap:
    """`copied` marks the `held` blocks that are mostly in `train` too."""

    def __init__(self, held: _Chosen, train: _Chosen, *, by_line: bool = True) -> None:
        owners, lengths, hashes = map(np.concatenate, zip(*_pieces(*held), strict=True))
        self._train, (self._hashes, which) = train, np.unique(hashes, return_inverse=True)
        uses = np.zeros(len(self._hashes), int)
        for _, places in self._in_train():
            np.add.at(uses, places, 1)
        of_a_passage = min(_MOST_OF_A_PASSAGE, max(8, train[2].sum() // 4))
        tells = uses[which] <= np.where(owners % 2, _MOST_OF_A_LINE * by_line, of_a_passage)
        # A line that is too short to compare, such as a subtitle's times, counts for a third.
        votes = tells * lengths * np.where(uses[which], 1, np.where(hashes, -1, -1 / 3))
        by_kind = np.bincount(owners, votes, 2 * len(held[1]))
        self.copied = (by_kind[::2] > 0) | (by_kind[1::2] > 0)
        self._telling = owners[tells] // 2, which[tells]

    def copies(self, of: np.ndarray) -> np.ndarray:
        """The blocks of `train` that share text with these held blocks."""
        (owners, which), tells = self._telling, np.zeros(len(self._hashes), bool)
        tells[which[of[owners]]] = True
        found = np.zeros(len(self._train[1]), bool)
        for numbers, places in self._in_train() if tells.any() else ():
            found[numbers[tells[places]]] = True
        return found

    def _in_train(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks, and which of the hashes they have."""
        likely, wanted = np.zeros(2**24, bool), self._hashes
        likely[wanted[wanted > 0] >> np.uint64(40)] = True
        for owners, _, hashes in _pieces(*self._train):
            hits = np.flatnonzero(likely[hashes >> np.uint64(40)] & (hashes > 0))
            places = np.searchsorted(wanted, hashes[hits]).clip(max=len(wanted) - 1)
            same = wanted[places] == hashes[hits]
            yield owners[hits[same]] // 2, places[same]


def _pieces(
    documents: Documents, blocks: np.ndarray, chosen: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Twice their block's number, and one more for a line; their lengths; their hashes.

    One passage in sixteen is taken, picked by its own first bytes. A short line's hash is 0.
    """
    numbers, each = np.flatnonzero(chosen), blocks[chosen]
    each["is_last"] = True
    for text in itertools.chain([""], documents.text(each, f"{MARK}\n")):
        data = _letters(text).encode().replace(MARK.encode(), b"\xff")  # No UTF-8 has that byte.
        byte = np.frombuffer(data, np.uint8)
        breaks = np.flatnonzero((byte == ord("\n")) | (byte == 0xFF))
        stops = breaks - np.arange(len(breaks))  # Of the lines, once the breaks are taken out.
        ends, lines = stops[byte[breaks] == 0xFF], np.diff(stops, prepend=0)
        byte = np.frombuffer(data := data.translate(None, b"\n\xff") + bytes(8), np.uint8)

        count = max(0, len(data) - 8 - _PASSAGE + 1)
        picks = sum(byte[n : n + count] * np.uint8(k) for n, k in enumerate((37, 101, 59, 151)))
        passages, lines, stops = np.flatnonzero(picks < 16), lines[lines > 0], stops[lines > 0]
        starts = np.append(passages, stops - lines)
        lengths = np.append(np.full(len(passages), _PASSAGE), lines)
        first, last = (ends.searchsorted(at, "right") for at in (starts, starts + lengths - 1))

        # Eight words, spread evenly, are all of a passage and enough of a longer line.
        places = starts[:, None] + np.maximum(lengths - 8, 0)[:, None] * np.arange(8) // 7
        words = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))[places]
        hashes = np.where(lengths < _LINE, 0, (words ^ words >> np.uint64(29)) @ MIXERS)
        owners = 2 * numbers[first] + (np.arange(len(starts)) >= len(passages))
        yield owners[first == last], lengths[first == last], hashes[first == last]
        numbers = numbers[len(ends) :]


def _letters(text: str) -> str:
    """What editions of a text share: its letters and digits, without case, accents or tags."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _TAG.sub("", text))
    data = f"\n{text}".replace(" http", "\nhttp").encode().translate(None, _SIGNS)
    data = _LINE_NUMBER.sub(lambda number: number[0] + b"\n", data)
    text = unicodedata.normalize("NFKD", data.decode()).casefold()
    codes = np.frombuffer(text.replace(":", "\n").replace("\r", "\n").encode("utf-16-le"), "<u2")
    return codes[_is_kept().take(codes)].tobytes().decode("utf-16-le")


@functools.cache
def _is_kept() -> np.ndarray:
    """For each unit of UTF-16. What takes two of them counts as a letter."""
    units = map(chr, range(2**16))
    return np.array([c.isalnum() or "\ud800" <= c <= "\udfff" or c in ("\n", MARK) for c in units])

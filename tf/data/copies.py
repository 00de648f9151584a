"""Which blocks hold the same text, however it is cut, spaced, accented or marked up."""

import collections
import functools
import html
import itertools
import re
import string
import unicodedata
from collections.abc import Iterator

import numpy as np

from ..text.pieces import MARK
from .documents import Documents

MIXERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, 9, dtype=np.uint64)

_Chosen = tuple[Documents, np.ndarray, np.ndarray]  # Their blocks, and a mask of those.
_PASSAGE, _LINE = 8 * len(MIXERS), 20  # As many bytes in common are a copy, and no chance.
_SIGNS = string.punctuation.encode()
_TAG, _ENTITY = re.compile(r"</?[a-zA-Z][^<>\n]{0,200}>"), re.compile(r"&#?\w{1,10};")
_LINE_NUMBER = re.compile(rb"\n[0-9]+")


def in_common(held: _Chosen, train: _Chosen) -> tuple[np.ndarray, np.ndarray]:
    """The `held` blocks that are mostly in `train` too, and the blocks that have them there."""
    owners, passages = map(np.concatenate, zip(*_passages(*held), strict=True))
    wanted, which, uses = np.unique(passages, return_inverse=True, return_counts=True)
    # A template, such as the prompt of every chat, makes no record a copy.
    is_own = uses <= max(4, len(np.unique(owners)) // 4)
    likely, is_seen = np.zeros(2**24, bool), np.zeros(len(wanted), bool)
    likely[wanted[is_own] >> np.uint64(40)] = True
    copies = np.zeros(len(train[1]), bool)
    for numbers, passages in _passages(*train) if is_own.any() else ():
        hits = np.flatnonzero(likely[passages >> np.uint64(40)])
        places = np.searchsorted(wanted, passages[hits]).clip(max=len(wanted) - 1)
        same = (wanted[places] == passages[hits]) & is_own[places]
        is_seen[places[same]] = copies[numbers[hits[same]]] = True
    own, seen = (np.bincount(owners[x[which]], minlength=len(held[1])) for x in (is_own, is_seen))
    return 2 * seen > own, copies


def lines_recur(text: Documents, blocks: np.ndarray, train: np.ndarray) -> bool:
    """Whether `train` has most of the held-out lines, of those that are no template."""

    def lines(mask: np.ndarray) -> Iterator[bytes]:
        pieces = map(bytes.splitlines, text.data(blocks[mask], ""))
        return map(bytes.strip, itertools.chain.from_iterable(pieces))

    once = (line for line, count in collections.Counter(lines(~train)).items() if count == 1)
    held = {line for line in once if len(line.translate(None, _SIGNS + b"0123456789")) >= _LINE}
    return len(held.intersection(lines(train))) > 0.75 * len(held) + 5


def _passages(
    documents: Documents, blocks: np.ndarray, chosen: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The blocks and the hashes of one passage in sixteen, picked by its own first bytes."""
    numbers, each = np.flatnonzero(chosen), blocks[chosen]
    each["is_last"] = True
    for text in itertools.chain([""], documents.text(each, f"{MARK}\n")):
        data = _letters(text).encode().replace(MARK.encode(), b"\xff")  # No UTF-8 has that byte.
        count, byte = max(0, len(data) - _PASSAGE + 1), np.frombuffer(data, np.uint8)
        picks = sum(byte[n : n + count] * np.uint8(k) for n, k in enumerate((37, 101, 59, 151)))
        starts, ends = np.flatnonzero(picks < 16), np.flatnonzero(byte == 0xFF)
        whole = (first := ends.searchsorted(starts)) == ends.searchsorted(starts + _PASSAGE)
        words = np.ndarray(count, f"V{_PASSAGE}", data, strides=(1,))[starts[whole]].view(np.uint64)
        hashes = (words ^ words >> np.uint64(29)).reshape(-1, len(MIXERS)) @ MIXERS
        yield numbers[first[whole]], hashes
        numbers = numbers[len(ends) :]


def _letters(text: str) -> str:
    """What editions of a text share: its letters and digits, without case, accents or tags."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _TAG.sub("", text))
    data = text.encode().translate(None, _SIGNS + b" \t")
    text = unicodedata.normalize("NFKD", _LINE_NUMBER.sub(b"", data).decode()).casefold()
    codes = np.frombuffer(text.encode("utf-16-le"), "<u2")
    return codes[_is_letter().take(codes)].tobytes().decode("utf-16-le")


@functools.cache
def _is_letter() -> np.ndarray:
    """For each unit of UTF-16. What takes two of them counts as a letter, and so does MARK."""
    units = map(chr, range(2**16))
    return np.array([c.isalnum() or "\ud800" <= c <= "\udfff" or c == MARK for c in units])

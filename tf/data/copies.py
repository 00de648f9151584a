"""Finds the passages of a corpus that repeat held-out text, by a sample of their shingles."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..tokenization.special_tokens import DOCUMENT_END_CHAR
from .blocks import lines_of
from .decoded_text import DecodedText, byte_count, canonical
from .overlap import MAX_OVERLAP
from .shingles import (
    SHINGLE_BYTES,
    ShingleIndex,
    choose_stride,
    comparable,
    covered_lengths,
    sample_shingles,
)

# A shingle is boilerplate, as a licence's are, if it occurs this many times as often as the average
# shingle does, or in more than _MAX_COPIES blocks.
_BOILERPLATE_RATIO = 3
_MAX_COPIES = 256
_LONGEST_WHOLE_LINE = 128  # Bytes. A copy may start or end between the words of a longer line.

# Turns a text into what a model reads of it. A word model, for example, reads some words as <unk>.
Respell = Callable[[str], str]


class Passage(NamedTuple):
    """All of a block, or some of its lines. `size` leaves out white space, as a block's does."""

    block: int  # The block's index.
    start: int
    stop: int
    size: int


class BlockText:
    """The blocks of a text, in order, as they are compared with other text."""

    def __init__(
        self, decoded: DecodedText, blocks: np.ndarray, respell: Respell | None = None
    ) -> None:
        self.blocks = blocks
        self._decoded = decoded
        self._respell = respell
        starts_document = np.append(True, blocks["ends_document"][:-1])
        self.is_whole_document = np.logical_and(starts_document, blocks["ends_document"])

    def units(self, indices: np.ndarray | slice = slice(None)) -> Iterator[str]:
        """Yields the text of some blocks, in which each block is one unit for `sample_shingles`."""
        chosen = self.blocks[indices]
        for first in range(0, len(chosen), 2**16):  # A copy of all would take much memory.
            as_documents = chosen[first : first + 2**16].copy()
            as_documents["ends_document"] = True
            text = self._decoded.text(as_documents, DOCUMENT_END_CHAR)
            yield from respelt(text, self._respell)

    def whole(self, block: int) -> Passage:
        start, stop, _, size, _ = self.blocks[block].item()
        return Passage(block, start, stop, size)

    def lines_that_match(self, block: int, index: ShingleIndex, keys: np.ndarray | None) -> Passage:
        """Returns the lines of a block from its first to its last shingle that `index` has.

        With `keys`, only those of the index count. A short document is never cut.
        """
        whole = self.whole(block)
        if self.is_whole_document[block]:
            return whole
        lines = list(lines_of(self._decoded, whole.start, whole.stop, _LONGEST_WHOLE_LINE))
        texts = [self._respell(line.decode()) if self._respell else line.decode() for line in lines]
        shingles = np.concatenate(list(sample_shingles(["".join(texts)], index.stride)))
        matched, matched_keys = index.find(shingles["hash"])
        if keys is not None:
            matched = matched[np.isin(matched_keys, keys)]
        if not len(matched):
            return whole

        # The copy begins after the start of the last sampled shingle that does not match.
        line_ends = np.cumsum([len(comparable(text)) for text in texts])
        first_line = 0
        stop_line = len(lines)
        if matched[0] > 0:
            first_line = int(line_ends.searchsorted(shingles["start"][matched[0] - 1] + 1, "right"))
        if matched[-1] + 1 < len(shingles):
            last_byte = shingles["start"][matched[-1] + 1] + SHINGLE_BYTES - 2
            stop_line = int(line_ends.searchsorted(last_byte, "right")) + 1
        start = whole.start + sum(map(len, lines[:first_line]))
        data = b"".join(lines[first_line:stop_line])
        return Passage(block, start, start + len(data), len(canonical(data)))


def respelt(text: Iterator[str], respell: Respell | None) -> Iterator[str]:
    """Applies `respell` to each unit of a text."""
    if respell is None:
        return text
    return (DOCUMENT_END_CHAR.join(map(respell, piece.split(DOCUMENT_END_CHAR))) for piece in text)


class CopyFinder:
    """Knows where else in a text its `candidates` occur, which are indices of blocks."""

    def __init__(self, text: BlockText, candidates: np.ndarray, max_group_size: float) -> None:
        self._text = text
        self._max_group_size = max_group_size
        self._candidates = np.unique(candidates)
        stride = choose_stride(byte_count(text.blocks[self._candidates]), byte_count(text.blocks))
        self._index = ShingleIndex(text.units(self._candidates), stride)
        shingles = self._index.shingles
        count = len(self._candidates)
        self._first_shingles = shingles["unit"].searchsorted(np.arange(count + 1))

        block_counts, self._hit_keys, self._hit_blocks = self._search()
        shingle_counts = block_counts[self._index.keys]
        average_count = shingle_counts.mean() if len(shingles) else 0
        most_copies = min(_BOILERPLATE_RATIO * average_count, _MAX_COPIES)
        self._is_boilerplate = shingle_counts > most_copies
        self._overlap = covered_fraction_of_each(shingles, shingle_counts > 1, count)
        self._boilerplate = covered_fraction_of_each(shingles, self._is_boilerplate, count)

    def _search(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns in how many blocks each key occurs, and the pairs of key and block, by key."""
        block_count = len(self._text.blocks)
        counts = np.zeros(self._index.key_count, np.int64)
        pairs = []
        for shingles in sample_shingles(self._text.units(), self._index.stride):
            matched, keys = self._index.find(shingles["hash"])
            found = np.unique(keys * block_count + shingles["unit"][matched])
            np.add.at(counts, found // block_count, 1)
            pairs.append(found[counts[found // block_count] <= _MAX_COPIES])
        keys, blocks = np.divmod(np.sort(np.concatenate(pairs)), block_count)
        return counts, keys, blocks

    def group_of(self, block: int) -> list[Passage] | None:
        """Returns a candidate and the copies that must be held out with it for a low overlap.

        None means that the candidate cannot be held out: too much of it is boilerplate or is
        scattered over the text, or its copies are too large.
        """
        number = int(self._candidates.searchsorted(block))
        if self._overlap[number] <= MAX_OVERLAP:
            return [self._text.whole(block)]
        if self._boilerplate[number] > MAX_OVERLAP:
            return None

        own = slice(self._first_shingles[number], self._first_shingles[number + 1])
        keys = self._index.keys[own]
        is_boilerplate = self._is_boilerplate[own]
        hit_shingles, hit_blocks = self._hits_of(keys, ~is_boilerplate)
        copies, shared_fractions = _copies_among(hit_blocks, len(keys))
        stays_in_train = is_boilerplate.copy()
        stays_in_train[hit_shingles[~np.isin(hit_blocks, [block, *copies])]] = True
        if covered_fraction(self._index.shingles[own], stays_in_train) > MAX_OVERLAP:
            return None

        sizes = self._text.blocks["size"]
        shared_sizes = shared_fractions * sizes[block]
        copy_sizes = np.where(self._text.is_whole_document[copies], sizes[copies], shared_sizes)
        if copy_sizes.sum() > self._max_group_size:
            return None
        others = (int(copy) for copy in copies if copy != block)
        passages = [self._text.lines_that_match(copy, self._index, keys) for copy in others]
        return [self._text.whole(block), *passages]

    def _hits_of(self, keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each occurrence of the `wanted` keys, as an index into `keys` and a block."""
        indices = np.flatnonzero(wanted)
        firsts = self._hit_keys.searchsorted(keys[indices])
        counts = self._hit_keys.searchsorted(keys[indices], "right") - firsts
        offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(indices, counts), self._hit_blocks[np.repeat(firsts, counts) + offsets]


def covered_fraction(shingles: np.ndarray, chosen: np.ndarray) -> float:
    """Returns the fraction of the text of `shingles` that lies in the `chosen` ones, a mask."""
    return float(covered_lengths(shingles[chosen]).sum() / max(1, covered_lengths(shingles).sum()))


def covered_fraction_of_each(
    shingles: np.ndarray, chosen: np.ndarray, unit_count: int
) -> np.ndarray:
    """Returns `covered_fraction` for each unit of a text."""
    covered = np.bincount(shingles["unit"][chosen], covered_lengths(shingles[chosen]), unit_count)
    total = np.bincount(shingles["unit"], covered_lengths(shingles), unit_count)
    return np.asarray(covered / np.maximum(total, 1))


def _copies_among(hit_blocks: np.ndarray, shingle_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the blocks that have over a tenth of a candidate's shingles, and their fractions.

    A copy may reach into the block before or after, so any shingle that is shared there counts too.
    """
    blocks, shared = np.unique(hit_blocks, return_counts=True)
    copies = blocks[shared > MAX_OVERLAP * shingle_count]
    is_copy = np.isin(blocks, np.concatenate([copies - 1, copies, copies + 1]))
    return blocks[is_copy], shared[is_copy] / shingle_count


def passages_that_repeat(
    text: BlockText, held_out: ShingleIndex, is_distinctive: np.ndarray, min_fraction: float
) -> list[Passage]:
    """Returns the passages of `text` that repeat a given held-out text.

    `is_distinctive` marks the keys of `held_out` that count as a sign of a copy, as boilerplate
    does not. A block has a passage if over `min_fraction` of its shingles have such keys.
    """
    shingle_counts = np.zeros(len(text.blocks), np.int32)
    distinctive_counts = np.zeros(len(text.blocks), np.int32)
    for shingles in sample_shingles(text.units(), held_out.stride):
        matched, keys = held_out.find(shingles["hash"])
        np.add.at(shingle_counts, shingles["unit"], 1)
        np.add.at(distinctive_counts, shingles["unit"][matched[is_distinctive[keys]]], 1)
    blocks = np.flatnonzero(distinctive_counts > min_fraction * shingle_counts).tolist()
    return [text.lines_that_match(block, held_out, None) for block in blocks]


def is_not_boilerplate(counts: np.ndarray) -> np.ndarray:
    """Returns which keys of held-out text the training text has no more often than a copy would."""
    return counts <= _BOILERPLATE_RATIO


def as_blocks(blocks: np.ndarray, passages: list[Passage]) -> np.ndarray:
    """Returns `passages` as an array of BLOCK, in the order of the text."""
    fields = np.fromiter(itertools.chain(*sorted(passages)), np.int64).reshape(-1, 4)
    indices, starts, stops, sizes = fields.T
    result = blocks[indices]
    result["ends_document"] &= stops == result["stop"]
    result["start"] = starts
    result["stop"] = stops
    result["size"] = sizes
    return result


def without(blocks: np.ndarray, passages: list[Passage]) -> np.ndarray:
    """Returns what is left of `blocks` without `passages`, each of which is in another block."""
    indices = sorted(passage.block for passage in passages)
    removed = as_blocks(blocks, passages)
    before = blocks[indices]
    before["stop"] = removed["start"]
    before["ends_document"] = False
    after = blocks[indices]
    after["start"] = removed["stop"]
    ends = np.column_stack([before, after])
    is_left = ends["start"] < ends["stop"]

    # Each block that loses a passage is replaced by the ends that it has left: none, one or two.
    counts = np.ones(len(blocks), np.intp)
    counts[indices] = is_left.sum(axis=1)
    is_replaced = np.zeros(len(blocks), bool)
    is_replaced[indices] = True
    result = np.repeat(blocks, counts)
    result[np.repeat(is_replaced, counts)] = ends[is_left]
    return result

"""Draws valid and test from the training text, unless the corpus has files that are named so.

1. The text is cut into blocks (blocks.py). Each block gets a sort key from the hash of its text.
2. Valid takes blocks from the lowest key up and test from the highest down, about 2% each.
3. If over a tenth of a block also occurs elsewhere, its copies are held out with it. If that is not
   possible, as for a licence that every file has, the block stays in train (copies.py).
4. If that leaves too little, the repetition belongs to the text, and the sort key alone decides.

So the sample is spread over the whole text, and every tokenizer gets the same splits. Rule 3 finds
copies by a sample, which misses some short repeats. So splits.py then measures the overlap. If
that is too high, the passages that cause it are left out of all splits.

To see why a given line is held out, run `transformer-xl preview --output=FOLDER` with the run's
corpus flags. FOLDER/splits.tsv has a range of lines for each held-out passage, and its reason:
`hash` for rules 2 and 4, `repeats ...` for rule 3, or `named split`. For a format other than plain
text it has only the first line of each record, so search the splits' text files instead.

Those are the splits of a new run. A run whose corpus has changed since it started keeps the
held-out text that it had (changed_text.py).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .copies import BlockText, CopyFinder, Passage

HELD_OUT_FRACTION = 0.02  # For each split. `_size_bounds` gives a small text more.
# These sizes leave out white space. The minimum fills NVIDIA's batch of 256 with words.
_MIN_SIZE = 3072
_MAX_FRACTION_OF_SMALL_TEXT = 0.05
_MAX_SIZE = 5_000_000

_CANDIDATES_RATIO = 4  # So many times the wanted size is searched for copies,
_MIN_CANDIDATES_SIZE = 2**17  # but at least this much.
_MAX_GROUP_RATIO = 3  # A block and its copies may be so many times a split's usual size.
_MAX_TIED_FRACTION = 0.1


class HeldOutPassage(NamedTuple):
    split: str
    passage: Passage
    copy_of: Passage | None = None  # None if it was held out for its own sort key.


def draw_held_out(text: BlockText, splits: Sequence[str]) -> list[HeldOutPassage]:
    """Returns the passages that go to `splits`, which is valid, or valid and test."""
    sizes = text.blocks["size"]
    sort_keys = scrambled(text.blocks["hash"])
    by_key_alone: dict[str, np.ndarray] = {}
    candidates = {}
    for split in splits:
        own_keys = sort_keys if split == "valid" else ~sort_keys
        order = np.argsort(own_keys, kind="stable")
        free = order[~np.isin(order, by_key_alone.get("valid", []))]
        by_key_alone[split] = _first_blocks(free, own_keys, sizes)
        searched = max(_CANDIDATES_RATIO * sizes[by_key_alone[split]].sum(), _MIN_CANDIDATES_SIZE)
        candidates[split] = order[: 1 + np.cumsum(sizes[order]).searchsorted(searched)].copy()

    wanted = {split: int(sizes[blocks].sum()) for split, blocks in by_key_alone.items()}
    return _with_copies(text, candidates, wanted) or [
        HeldOutPassage(split, text.whole(block))
        for split, blocks in by_key_alone.items()
        for block in blocks.tolist()
    ]


def usual_held_out_fraction(total_size: int) -> float:
    """Returns about how much of a text each drawn split gets."""
    min_size, max_size = _size_bounds(total_size)
    return max(min_size, min(HELD_OUT_FRACTION * total_size, max_size)) / total_size


def _size_bounds(total_size: int) -> tuple[float, float]:
    min_size = min(_MIN_SIZE, _MAX_FRACTION_OF_SMALL_TEXT * total_size)
    return min_size, min(_MAX_SIZE, 2 * HELD_OUT_FRACTION * total_size)


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """Spreads numbers evenly over 64 bits, in an order that tells nothing of their own."""
    first, second, third = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, 4, dtype=np.uint64)
    mixed = (numbers.astype(np.uint64) + second) * first
    return (mixed ^ mixed >> np.uint64(31)) * third


def _first_blocks(order: np.ndarray, sort_keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the first blocks of `order`: those in the lowest 2% of keys, within the bounds."""
    total = int(sizes.sum())
    # A block counts from its middle, so that a bound is missed by half a block at most.
    middles = np.cumsum(sizes[order]) - sizes[order] / 2
    fewest, most = middles.searchsorted(_size_bounds(total))
    rising_keys = sort_keys[order]
    in_range = rising_keys.searchsorted(np.uint64(HELD_OUT_FRACTION * 2**64))
    count = min(max(1, fewest, min(in_range, most)), len(order))

    # Blocks with the same text stay together, unless they are much of the corpus.
    with_ties = rising_keys.searchsorted(rising_keys[count - 1], "right") if count else 0
    if sizes[order[count:with_ties]].sum() <= _MAX_TIED_FRACTION * total:
        count = with_ties
    return order[:count].copy()


def _with_copies(
    text: BlockText, candidates: Mapping[str, np.ndarray], wanted: Mapping[str, int]
) -> list[HeldOutPassage] | None:
    """Holds candidates out with their copies, until each split has its `wanted` size.

    Returns None if a split gets too little that way.
    """
    total = int(text.blocks["size"].sum())
    max_group_size = _MAX_GROUP_RATIO * usual_held_out_fraction(total) * total
    finder = CopyFinder(text, np.concatenate(list(candidates.values())), max_group_size)
    held: dict[int, HeldOutPassage] = {}  # By block.
    for split, blocks in candidates.items():
        size = 0
        for block in blocks.tolist():
            if size >= wanted[split]:
                break
            group = None if block in held else finder.group_of(block)
            if group and all(held[p.block].split == split for p in group if p.block in held):
                size += _add_group(held, split, group)
        if size < wanted[split] / _CANDIDATES_RATIO or not size:
            return None
    return list(held.values())


def _add_group(held: dict[int, HeldOutPassage], split: str, group: Sequence[Passage]) -> int:
    """Adds a block and its copies to `held`, and returns their size."""
    original, *copies = group
    held[original.block] = HeldOutPassage(split, original)
    for copy in copies:
        if copy.block not in held:
            held[copy.block] = HeldOutPassage(split, copy, original)
        else:  # A block gives one passage, so that grows to cover both.
            earlier = held[copy.block].passage
            start = min(earlier.start, copy.start)
            stop = max(earlier.stop, copy.stop)
            merged = earlier._replace(start=start, stop=stop)
            held[copy.block] = held[copy.block]._replace(passage=merged)
    return sum(passage.size for passage in group)

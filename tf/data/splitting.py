"""The text of each split. One that has no files of its own is a sample of the training text.

A block's hash decides its split, before any tokenizer is chosen. So the sample is spread over the
whole, copies fall on one side, a new file moves nothing, and every tokenizer gets the same splits.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..config.data import CorpusConfig
from ..config.datasets import SPLITS
from ..errors import UserError
from ..text.pieces import MARK, between_words
from .documents import BLANKS, BLOCK, Documents, Ledger, power_of_two
from .sources import Sources
from .split_names import UNSPLIT

# Of each of valid and test. The bounds are in bytes that are not blank, and a small text gives a
# twentieth.
_SHARE, _FLOOR, _CEILING = 0.02, 4096, 5_000_000
_FEWEST_BLOCKS, _FEWEST_BYTES = 24, 20
_PASSAGE = 64  # As many bytes in common are a copy, and no chance.
_MIXERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, _PASSAGE // 8 + 1, dtype=np.uint64)


class SplitText:
    """Each split can be read many times. `hashes` are those of the blocks that were held out.

    With `earlier` hashes, no other blocks are held out. `at_the_end` is for a model of a release
    that held out the end of its text, and knew no documents.
    """

    def __init__(
        self,
        sources: Sources,
        flags: CorpusConfig,
        scratch: Path | None = None,
        earlier: Mapping[str, np.ndarray] | None = None,
        at_the_end: bool = False,
    ) -> None:
        self.ledger, self.repeats_itself = Ledger(), False
        self.hashes: dict[str, np.ndarray] = {}
        self._splits: dict[str, tuple[Documents, np.ndarray]] = {}
        for part, files in sources.parts.items():
            documents = Documents(list(files.values()), flags, self.ledger, scratch)
            if not documents:
                what = "The corpus" if part == UNSPLIT else f"The {part} split"
                raise UserError(f"{what} is empty: there is no text in {sources.name(part)}.")
            blocks = _stretch(0, documents.size) if at_the_end else documents.whole()
            self._splits["train" if part == UNSPLIT else part] = documents, blocks
            if part in ("train", UNSPLIT):  # It comes first, and the others are cut as it is.
                self.lists, self.documents = documents.lists, len(blocks)
                unit = "lines" if documents.lists == len(files) else "files"
                flags = dataclasses.replace(flags, documents=flags.documents or unit)

        documents, blocks = self._splits["train"]
        cut, parts = sources.cut_splits, {"train": blocks}
        if cut and at_the_end:
            parts = _ends(documents, cut)
        elif cut:
            parts = self._sample(documents, cut, earlier, sources.name("train"))
        self._splits |= {split: (documents, blocks) for split, blocks in parts.items()}
        self.splits = [split for split in SPLITS if split in self._splits]

    def _sample(
        self,
        documents: Documents,
        cut: Sequence[str],
        earlier: Mapping[str, np.ndarray] | None,
        name: str,
    ) -> dict[str, np.ndarray]:
        blocks, shown = documents.blocks()
        total = int(shown.sum())
        if len(blocks) < _FEWEST_BLOCKS:
            blocks, shown = documents.blocks(power_of_two(total // 64))
        if total < _FEWEST_BYTES or len(blocks) <= len(cut):
            raise UserError(f"{name} has only {total} bytes of text, too few to split.")
        hashes, floor = blocks["hash"], min(_FLOOR, total // 20)
        # A text with many copies would swamp the split that it fell into.
        _, which, uses = np.unique(hashes, return_inverse=True, return_counts=True)
        free = (uses[which] < 4) | (uses[which] * shown < total / 100)
        free |= 10 * shown[free].sum() < total
        if earlier is None:
            held = _first(cut, _mixed(hashes), shown, free, floor)
        else:
            held = {split: np.isin(hashes, earlier.get(split, ())) for split in cut}
        train = ~np.any(list(held.values()), axis=0)
        copied, copies = _in_common(documents, blocks, shown, train)
        # A held-out block that train has too goes there. If few would stay, its copies must go.
        is_starved = any(2 * shown[h & copied].sum() > shown[h].sum() for h in held.values())
        if is_starved and 4 * shown[copies].sum() < total and all(map(np.any, held.values())):
            train &= ~copies
            self.ledger.read -= (size := int(blocks["size"][copies].sum()))
            self.ledger.left_out["copies of held-out text"] = size
        else:
            held = {split: chosen & ~copied for split, chosen in held.items()}
            train |= copied
        if not (train.any() and all(chosen.any() for chosen in held.values())):
            self.repeats_itself, places = True, np.arange(len(blocks))
            held = _first(cut, _mixed(places), shown, places > 0, floor)
            train = ~np.any(list(held.values()), axis=0)
        self.hashes = {split: hashes[chosen] for split, chosen in held.items()}
        numbers = np.cumsum(blocks["is_last"]) - blocks["is_last"]  # Of their documents.
        order = np.argsort(_mixed(numbers), kind="stable")
        return {s: blocks[order[chosen[order]]] for s, chosen in (held | {"train": train}).items()}

    def text(self, split: str, marked: bool = False) -> Iterator[str]:
        """If `marked`, each document ends in MARK."""
        documents, blocks = self._splits[split]
        several = self.documents > 1 or np.count_nonzero(blocks["is_last"]) > 1
        return documents.text(blocks, MARK if marked else "" if several else None)

    def size(self, split: str) -> int:
        return int(self._splits[split][1]["size"].sum())

    def sample(self, characters: int) -> list[str]:
        """About so many characters, spread evenly over train."""
        share, sample, owed = characters / self.size("train"), [], 0.0
        for piece in between_words(self.text("train"), min(2**14, characters // 16)):
            if owed >= 0:
                sample.append(piece)
                owed -= len(piece)
            owed += share * len(piece.encode())
        return sample


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Evenly spread over 64 bits, in an order that tells nothing of the numbers' own."""
    mixed = (numbers.astype(np.uint64) + _MIXERS[1]) * _MIXERS[0]
    return (mixed ^ mixed >> np.uint64(31)) * _MIXERS[2]


def _first(
    cut: Sequence[str], ranks: np.ndarray, shown: np.ndarray, free: np.ndarray, floor: int
) -> dict[str, np.ndarray]:
    """The `free` blocks of the lowest ranks for valid, and of the highest for test."""
    held = {}
    for split, rank in zip(cut, (ranks, ~ranks), strict=False):
        order = np.flatnonzero(free)[np.argsort(rank[free])]
        fewest, most = np.searchsorted(np.cumsum(shown[order]), (floor, _CEILING))
        count = np.searchsorted(rank[order], np.uint64(_SHARE * 2**64))
        chosen = order[: max(fewest + 1, min(int(count), most))]
        held[split] = free & np.isin(rank, rank[chosen])
        free = free & ~held[split]
    return held


def _in_common(
    documents: Documents, blocks: np.ndarray, shown: np.ndarray, train: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The held-out blocks that are mostly in `train` too, and the blocks that have them there."""
    held = ~train & (shown >= _PASSAGE)
    found = zip(*_passages(documents, blocks, shown, held), strict=True)
    owners, passages = map(np.concatenate, found)
    wanted, which, uses = np.unique(passages, return_inverse=True, return_counts=True)
    # A template, such as the prompt of every chat, makes no record a copy.
    is_own = uses <= max(4, int(held.sum()) // 4)
    likely, is_seen = np.zeros(2**24, bool), np.zeros(len(wanted), bool)
    likely[wanted[is_own] >> np.uint64(40)] = True
    copies = np.zeros(len(blocks), bool)
    for numbers, passages in _passages(documents, blocks, shown, train & is_own.any()):
        hits = np.flatnonzero(likely[passages >> np.uint64(40)])
        places = np.searchsorted(wanted, passages[hits]).clip(max=len(wanted) - 1)
        same = (wanted[places] == passages[hits]) & is_own[places]
        is_seen[places[same]] = copies[numbers[hits[same]]] = True
    own, seen = (np.bincount(owners[x[which]], minlength=len(blocks)) for x in (is_own, is_seen))
    return 2 * seen > own, copies


def _passages(
    documents: Documents, blocks: np.ndarray, shown: np.ndarray, chosen: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The blocks and the hashes of one passage in sixteen, picked by its own first bytes."""
    numbers, ends, offset = np.flatnonzero(chosen), np.cumsum(shown[chosen]), 0
    for data in documents.data(blocks[chosen]):
        data = data.translate(None, BLANKS)
        count, byte = max(0, len(data) - _PASSAGE + 1), np.frombuffer(data, np.uint8)
        picks = sum(byte[n : n + count] * np.uint8(k) for n, k in enumerate((37, 101, 59, 151)))
        starts = np.flatnonzero(picks < 16)
        owners = np.searchsorted(ends, offset + starts, side="right")
        whole, offset = offset + starts + _PASSAGE <= ends[owners], offset + len(data)
        words = np.ndarray(count, f"V{_PASSAGE}", data, strides=(1,))[starts[whole]].view(np.uint64)
        hashes = (words ^ words >> np.uint64(29)).reshape(-1, len(_MIXERS)) @ _MIXERS
        yield numbers[owners[whole]], hashes


def _stretch(start: int, stop: int) -> np.ndarray:
    return np.array([(start, stop - start, 0, False)], BLOCK)


def _ends(documents: Documents, cut: Sequence[str]) -> dict[str, np.ndarray]:
    """The last twentieths, each from the start of a line or a word, exactly as 1.1 cut them."""
    size, blanks = documents.size, " \t\r\n\xa0\u3000"
    text = documents.text(_stretch(0, size), None)
    visible = sum(len(piece) - sum(map(piece.count, blanks)) for piece in text)
    share = min(max(2, visible // 20), _CEILING)
    tail = b"".join(documents.read(max(0, size - 16 * share), size)).decode(errors="ignore")
    codes = np.frombuffer(tail.encode("utf-32-le"), "<u4")
    places, edges = np.flatnonzero(~np.isin(codes, list(map(ord, blanks)))), [0]
    for count in range(len(cut), 0, -1):
        start, stop = places.take([-count * share, share // 2 - count * share], mode="wrap")
        line, word = (
            re.compile(boundary).search(tail, start, stop + 1)
            for boundary in (r"\r\n?|\n", r"(?<=\S)(?=\s)")
        )
        edges.append(size - len(tail[found.end() if (found := line or word) else start :].encode()))
    return dict(zip(("train", *cut), map(_stretch, edges, [*edges[1:], size]), strict=True))

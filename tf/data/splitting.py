"""The text of each split. One that has no files of its own is a sample of the training text.

A block's hash decides its split, before any tokenizer is chosen. So the sample is spread over the
whole, copies fall on one side, a new file moves nothing, and every tokenizer gets the same splits.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..config.corpus_options import AT_THE_END, SPLITS, Recipe
from ..system.console import log
from ..system.errors import UserError
from ..tokenization.pieces import MARK, between_words
from .copies import MIXERS, Overlap
from .documents import BLOCK, Documents, power_of_two
from .sources import READ, Sources
from .split_names import UNSPLIT

_Masks = dict[str, np.ndarray]  # Which of the blocks each split has.
_Sample = tuple[np.ndarray, _Masks]  # With those blocks.

# Of each of valid and test. The bounds are in bytes that are not blank. The floor fills NVIDIA's
# batch of 256 with words, and a small text gives a twentieth.
_SHARE, _FLOOR, _CEILING = 0.02, 3072, 5_000_000
_FEWEST_BLOCKS, _FEWEST_BYTES, _FEWEST_LINES = 64, 20, 200


class SplitText:
    """Each split can be read many times.

    The hashes of the held-out blocks are saved in `folder`, if there is one. With an `earlier`
    folder, only blocks that were held out there are held out again.
    """

    def __init__(
        self, sources: Sources, recipe: Recipe, folder: Path | None, earlier: Path | None = None
    ) -> None:
        self.ledger, self._folder, self._earlier = collections.Counter[str](), folder, earlier
        self._texts: dict[str, Documents] = {}
        for part, files in sources.parts.items():  # Train comes first.
            text = Documents(sources, files, recipe, self.ledger, folder)
            self._texts["train" if part == UNSPLIT else part] = text
            unit = "lines" if text.lists == len(files) else "files"  # The others are cut as it is.
            recipe = dataclasses.replace(recipe, documents=recipe.documents or unit)
        sources.require_most(self.ledger)
        for part, text in zip(sources.parts, self._texts.values(), strict=True):
            if not len(text.whole):
                what = "The corpus" if part == UNSPLIT else f"The {part} split"
                raise UserError(f"{what} is empty: there is no text in {sources.name(part)}.")

        train, texts, cut = self._texts["train"], self._texts.items(), sources.cut
        self._blocks, self.documents = {s: text.whole for s, text in texts}, len(train.whole)
        if recipe.held_out == AT_THE_END:  # That release knew no documents.
            self._blocks, self.documents = {s: _stretch(0, text.size) for s, text in texts}, 1
            self._blocks |= _ends(train, cut) if cut else {}
        else:
            if cut:
                blocks, masks = self._sample(train, cut, sources.name("train"))
            else:
                blocks = train.blocks() if sources.trains_on_unnamed else train.whole
                masks = {"train": np.ones(len(blocks), bool)}
            for split in self._texts.keys() - {"train"} if sources.trains_on_unnamed else ():
                masks["train"] &= ~self._copies_of(split, blocks, masks["train"], sources)
            self.ledger["copies of held-out text"] = copies = _size(blocks[~_union(masks)])
            self.ledger[READ] -= copies
            numbers = np.cumsum(blocks["is_last"]) - blocks["is_last"]  # Of their documents.
            order = np.argsort(_mixed(numbers), kind="stable")
            self._blocks |= {split: blocks[order[mask[order]]] for split, mask in masks.items()}
        self.splits = [split for split in SPLITS if split in self._blocks]
        if folder and self.documents > 1:
            lists = ", as sorted lines are a list (--documents=files if not)" * bool(train.lists)
            log.info(f"The text has {self.documents:,} documents{lists}")

    def _sample(self, text: Documents, cut: Sequence[str], name: str) -> _Sample:
        blocks, total = text.blocks(), int(text.whole["shown"].sum())
        if len(blocks) < _FEWEST_BLOCKS:
            blocks = text.blocks(power_of_two(total // (2 * _FEWEST_BLOCKS)))
        if total < _FEWEST_BYTES or len(blocks) <= len(cut):
            raise UserError(f"{name} has only {total} bytes of text, too few to split.")
        blocks, masks = self._unseen(text, blocks, cut)
        if not masks and self._earlier:
            raise UserError(
                f"Too little of the text that this run held out is still in {name} for a fair"
                " score. Restore it, or start a new run with --warm_start_path."
            )
        if not masks:
            if self._folder:
                log.warning("The text only repeats itself, so its held-out scores will mean little")
            places = np.arange(len(blocks))
            masks = _first(cut, _mixed(places), blocks["shown"], places > 0)
            masks["train"] = ~_union(masks)
        if self._folder:
            for split in cut:
                _hashes(blocks)[masks[split]].tofile(self._folder / f"{split}.hashes")
        return blocks, masks

    def _copies_of(
        self, split: str, blocks: np.ndarray, train: np.ndarray, sources: Sources
    ) -> np.ndarray:
        """The blocks that have a named split's text, as a whole book beside its parts does."""
        named = self._texts[split]
        every = np.ones(len(own := named.blocks()), bool)
        theirs = self._texts["train"], blocks, train
        overlap = Overlap((named, own, every), theirs, by_line=False)
        copies = overlap.copies(overlap.copied) | train & np.isin(blocks["hash"], own["hash"])
        if 2 * _size(blocks[copies]) > _size(blocks[train]):
            raise UserError(
                f"Most of the text that would be trained on is also in the {split} split,"
                f" {sources.name(split)}. Choose with --files, or name the training file train."
            )
        return copies

    def _unseen(self, text: Documents, usual: np.ndarray, cut: Sequence[str]) -> _Sample:
        """Splits of which train has no copy, if there are such.

        A held-out block that train has too goes there. If few would stay, its copies leave train
        instead, and if those are many, another sample is tried.
        """
        found: _Sample = usual, {}
        for blocks, held in self._tries(text, usual, cut):
            shown, train = blocks["shown"], ~_union(held)
            if not all(map(np.any, [train, *held.values()])):
                continue
            overlap = Overlap((text, blocks, ~train), (text, blocks, train))
            rest = {split: mask & ~overlap.copied for split, mask in held.items()}
            stays = min(shown[rest[s]].sum() / shown[held[s]].sum() for s in cut)
            if stays < 1 / 2 and 4 * shown[copies := overlap.copies(~train)].sum() < shown.sum():
                return blocks, held | {"train": train & ~copies}
            if stays > 1 / 8:
                return blocks, rest | {"train": train | overlap.copied}
            if stays and not found[1]:
                found = blocks, rest | {"train": train | overlap.copied}
        return found

    def _tries(self, text: Documents, blocks: np.ndarray, cut: Sequence[str]) -> Iterator[_Sample]:
        """The usual one; one of single lines, for a shuffled copy; and ever smaller ones."""
        yield blocks, self._held(blocks, cut, 1)
        lines = text.blocks(by_line=True)
        if len(np.unique(lines["hash"])) >= max(_FEWEST_LINES, len(blocks) + 1):
            yield (blocks := lines), self._held(lines, cut, 1)
        yield from ((blocks, self._held(blocks, cut, divisor)) for divisor in (4, 16))

    def _held(self, blocks: np.ndarray, cut: Sequence[str], divisor: int) -> _Masks:
        if self._earlier:
            held = {split: np.zeros(len(blocks), bool) for split in cut}
            for path in (path for path in self._earlier.glob("*.hashes") if path.stem in cut):
                before = np.fromfile(path, "<u4").reshape(-1, 2)
                same, between = map(np.isin, _hashes(blocks).T, before.T)
                held[path.stem] = same if same.any() else between  # Its blocks were edited.
            return held
        # What recurs more than the rest, as a licence does, would swamp a held-out split.
        _, which, uses = np.unique(blocks["hash"], return_inverse=True, return_counts=True)
        free = uses[which] <= max(2, np.median(uses))
        return _first(cut, _mixed(blocks["hash"]), blocks["shown"], free, divisor)

    def text(self, split: str, marked: bool = False) -> Iterator[str]:
        """If `marked`, each document ends in MARK."""
        documents, blocks = self._texts.get(split, self._texts["train"]), self._blocks[split]
        several = self.documents > 1 or blocks["is_last"].sum() > 1
        return documents.text(blocks, MARK if marked else "" if several else None)

    def size(self, split: str) -> int:
        return _size(self._blocks[split])

    def sample(self, characters: int) -> list[str]:
        """About so many characters, spread evenly over train."""
        share, sample, owed = characters / self.size("train"), [], 0.0
        for piece in between_words(self.text("train"), min(2**14, characters // 16)):
            if owed >= 0:
                sample.append(piece)
                owed -= len(piece)
            owed += share * len(piece.encode())
        return sample


def _hashes(blocks: np.ndarray) -> np.ndarray:
    """[blocks, 2]: each one's own, and one of its two neighbours."""
    own = blocks["hash"]
    return np.column_stack([own, 3 * np.roll(own, 1) + np.roll(own, -1)]).astype("<u4")


def _union(masks: _Masks) -> np.ndarray:
    return np.array(np.any(list(masks.values()), axis=0))


def _size(blocks: np.ndarray) -> int:
    return int((blocks["stop"] - blocks["start"]).sum())


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Evenly spread over 64 bits, in an order that tells nothing of the numbers' own."""
    mixed = (numbers.astype(np.uint64) + MIXERS[1]) * MIXERS[0]
    return (mixed ^ mixed >> np.uint64(31)) * MIXERS[2]


def _first(
    cut: Sequence[str], ranks: np.ndarray, shown: np.ndarray, free: np.ndarray, divisor: int = 1
) -> _Masks:
    """The `free` blocks of the lowest ranks for valid, and of the highest for test."""
    held, share = {}, _SHARE / divisor
    bounds = min(_FLOOR, shown.sum() / 20) / divisor, min(_CEILING, 2 * share * shown.sum())
    for split, rank in zip(cut, (ranks, ~ranks), strict=False):
        order = np.flatnonzero(free)[np.argsort(rank[free])]
        # A block counts from its middle, so that a bound is missed by half a block at most.
        middles = np.cumsum(shown[order]) - shown[order] / 2
        fewest, most = np.searchsorted(middles, bounds)
        count = np.searchsorted(rank[order], np.uint64(share * 2**64))
        chosen = order[: max(1, fewest, min(int(count), most))]
        held[split] = free & np.isin(rank, rank[chosen])
        free = free & ~held[split]
    return held


def _stretch(start: int, stop: int) -> np.ndarray:
    return np.array([(start, stop, False, 0, 0)], BLOCK)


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

"""A split's ids, which are little-endian int32 on disk, as batches that may start anywhere."""

import contextlib
import dataclasses
import functools
import itertools
import os
import resource
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..system.errors import UserError

Read = Callable[[int, int], np.ndarray]  # The ids from a start to a stop.

_IDS_AT_ONCE = 2**20
_MAX_BATCH_TOKENS = 2**26
_BLOCK_TOKENS = 2**16  # Enough to hide NumPy's cost per call, and decoded in a few milliseconds.
_MOST_SHUFFLED = 2**16  # More documents move in groups, which preparing has mixed already.


class OpenFile:
    """Keeps its content when another command moves, replaces or deletes the file."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < allowed < 2 * self._descriptor:  # lm1b has hundreds of files.
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (2 * allowed, most))

    def read(self, start: int, stop: int) -> bytes:
        # Not a memory map, whose pages would count as ours and grow with the corpus.
        data = os.pread(self._descriptor, stop - start, start)
        if len(data) < min(stop, self.size) - start:
            raise UserError(f"{self.path} was cut short while in use. Run the command again.")
        return data


class Ids:
    """The ids in these files. Documents that end in `mark` have their own order in each copy."""

    def __init__(self, files: Sequence[OpenFile], mark: int | None = None) -> None:
        self.files, self._mark = files, mark
        self._starts = np.cumsum([0, *(file.size // 4 for file in files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def blocks(self) -> Iterator[np.ndarray]:
        for file in self.files:
            for start in range(0, file.size, 4 * _IDS_AT_ONCE):
                yield np.frombuffer(file.read(start, start + 4 * _IDS_AT_ONCE), "<i4")

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """Of the stretches that stay whole: files, or documents."""
        ends, position = [self._starts[:0]], 1
        for block in self.blocks() if self._mark is not None else ():
            ends.append(np.flatnonzero(block == self._mark) + position)
            position += len(block)
        found = np.concatenate(ends)
        return np.union1d(self._starts, found[:: 1 + len(found) // _MOST_SHUFFLED])

    def shifts(self, passes: int, seed: int) -> list[int]:
        random = np.random.default_rng(seed)
        return random.integers(len(self), size=passes).tolist() if passes > 1 else [0]

    def copies(self, shifts: Sequence[int]) -> Read:
        """Reads from one copy after another, each rotated by its shift."""
        size, edges = len(self), self._edges

        @functools.lru_cache(256)
        def arranged(shift: int) -> tuple[np.ndarray, np.ndarray]:
            """Where each stretch ends in the copy, and in the files."""
            order = np.arange(len(edges) - 1)
            if shift and self._mark is not None:  # The two at the ends may lack a mark.
                np.random.default_rng(shift).shuffle(order[1:-1])
            return np.cumsum(np.diff(edges)[order]), edges[1:][order]

        def read(start: int, stop: int) -> np.ndarray:
            pieces = []
            while start < stop:
                copy, position = divmod(start, size)
                ends, sources = arranged(shift := shifts[copy % len(shifts)])
                number = ends.searchsorted(at := (position + shift) % size, "right")
                source = int(sources[number]) - (left := int(ends[number]) - at)
                count = min(stop - start, size - position, left)
                file = int(self._starts.searchsorted(source, "right")) - 1
                source -= int(self._starts[file])
                pieces.append(self.files[file].read(4 * source, 4 * (source + count)))
                start += count
            return np.frombuffer(b"".join(pieces), "<i4")

        return read


class Batch(NamedTuple):
    """int32 [rows, length]. The last batch of a file may be shorter than the others."""

    inputs: np.ndarray
    labels: np.ndarray


class Layout(NamedTuple):
    """A split as `batch_size` streams that advance `tgt_len` tokens a batch."""

    split: str
    batch_size: int
    tgt_len: int

    def name(self, shard: str = "") -> str:
        return f"{self.split}{shard}.bsz-{self.batch_size}.tlen-{self.tgt_len}"

    @property
    def block_batches(self) -> int:
        return max(1, _BLOCK_TOKENS // (self.batch_size * self.tgt_len))

    def width(self, tokens: int) -> int:
        """The length of each stream. A stream needs an input and its label."""
        if (width := tokens // self.batch_size) < 2:
            raise UserError(
                f"The {self.split} split is too short for a batch of {self.batch_size}: each row"
                f" needs two tokens. The largest batch size that fits is {tokens // 2}."
            )
        if self.batch_size * min(width, self.tgt_len) > _MAX_BATCH_TOKENS:
            raise UserError(
                f"A batch holds at most {_MAX_BATCH_TOKENS:,} tokens. Lower the batch size or"
                " --tgt_len."
            )
        return width

    def windows(self, read: Read, starts: range, width: int, length: int) -> Iterator[np.ndarray]:
        """[streams, length + 1] along the streams at `starts`. The last column is only a label."""
        stride = 8 * self.block_batches * self.tgt_len
        for left in range(0, width - 1, stride):
            right = min(left + stride + 1, width)
            block = np.stack([read(start + left, start + right) for start in starts])
            yield from (block[:, at : at + length + 1] for at in range(0, right - left - 1, length))


@dataclasses.dataclass(frozen=True)
class Records:
    """One round of `num_batch` batches goes through a split `passes` times, if that is known."""

    batch_size: int
    tgt_len: int
    passes: int | None
    num_batch: int
    read_round: Callable[[int, slice, np.random.Generator], Iterator[Batch]]

    def batches(
        self, start: int = 0, *, rank: int = 0, ranks: int = 1, repeat: bool = False, seed: int = 0
    ) -> Iterator[Batch]:
        """The batches from number `start` on, with rows `rank`, `rank + ranks` and so on.

        Whatever differs from round to round is decided by `seed` and the round's number.
        """
        if self.batch_size % ranks:
            raise UserError(f"{ranks} ranks cannot share {self.batch_size} streams evenly.")
        first_round, skip = divmod(start, self.num_batch)
        for number in itertools.count(first_round) if repeat else range(first_round, 1):
            random = np.random.default_rng([seed, number])
            yield from self.read_round(skip, slice(rank, None, ranks), random)
            skip = 0

    @classmethod
    def of_ids(cls, ids: Ids, layout: Layout, shifts: Sequence[int] = ()) -> "Records":
        """The batches that records with these `shifts` would hold. Without, a round draws one."""
        (_, rows, length), passes = layout, len(shifts) or 1
        width = spacing = layout.width(len(ids) * passes)
        if not shifts and width >= length:  # Whole segments: what one round omits, another has.
            width = width // length * length + 1

        def read_round(skip: int, mine: slice, random: np.random.Generator) -> Iterator[Batch]:
            read = ids.copies(shifts or [int(random.integers(len(ids)))])
            done = skip * length
            starts = range(done, done + rows * spacing, spacing)[mine]
            for window in layout.windows(read, starts, width - done, length):
                yield Batch(window[:, :-1].copy(), window[:, 1:].copy())

        return cls(rows, length, passes, -(-(width - 1) // length), read_round)

"""Batches from tfrecords or straight from ids, a block at a time, starting anywhere."""

import abc
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from . import tfrecord
from .ids import IdFile, OpenFile

REBUILD = "Delete it, and it is made again from the text."
_MAX_BATCH_TOKENS = 2**26
_BLOCK_TOKENS = 2**16  # Enough to hide NumPy's cost per call, and decoded in a few milliseconds.
_MOST_SHUFFLED = 2**16  # More documents move in groups, which preparing has mixed already.


class Batch(NamedTuple):
    """int32 [rows, length]. The last batch of a file may be shorter than the others."""

    inputs: np.ndarray
    labels: np.ndarray


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except tfrecord.Damaged as error:
        raise UserError(f"{path} {error}. {REBUILD}") from None


@dataclasses.dataclass(frozen=True)
class RecordLayout:
    split: str
    batch_size: int
    tgt_len: int

    def name(self, shard: str = "") -> str:
        return f"{self.split}{shard}.bsz-{self.batch_size}.tlen-{self.tgt_len}"

    def width(self, tokens: int) -> int:
        """The length of each stream. A stream needs an input and its label."""
        width = tokens // self.batch_size
        if width < 2:
            fix = f"The largest batch size that fits is {tokens // 2}."
            raise UserError(
                f"The {self.split} split is too short for a batch of {self.batch_size}."
                f" {fix if tokens > 1 else 'It needs at least two tokens.'}"
            )
        if self.batch_size * min(width, self.tgt_len) > _MAX_BATCH_TOKENS:
            raise UserError(
                f"A batch holds at most {_MAX_BATCH_TOKENS:,} tokens. Lower the batch size or"
                " --tgt_len."
            )
        return width


@dataclasses.dataclass(frozen=True)
class Records(abc.ABC):
    """One split, laid out as `batch_size` streams that advance `tgt_len` tokens a batch.

    One round of `num_batch` batches goes through the text `passes` times, if that is known.
    """

    batch_size: int
    tgt_len: int
    passes: int | None

    @property
    @abc.abstractmethod
    def num_batch(self) -> int: ...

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
            yield from self._round(skip, slice(rank, None, ranks), random)
            skip = 0

    @abc.abstractmethod
    def _round(self, skip: int, rows: slice, random: np.random.Generator) -> Iterator[Batch]: ...


class Text:
    """The ids of a split. Documents that end in `mark` have their own order in each copy of it."""

    def __init__(self, files: Sequence[IdFile], mark: int | None = None) -> None:
        self._files, self._mark = files, mark
        self._starts = np.cumsum([0, *map(len, files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def blocks(self) -> Iterator[np.ndarray]:
        return (block for file in self._files for block in file.blocks())

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        """Of the stretches that stay whole: files, or documents."""
        ends, position = [self._starts[:0]], 1
        for block in self.blocks() if self._mark is not None else ():
            ends.append(np.flatnonzero(block == self._mark) + position)
            position += len(block)
        found = np.concatenate(ends)
        return np.union1d(self._starts, found[:: 1 + len(found) // _MOST_SHUFFLED])

    def copies(self, shifts: Sequence[int]) -> Callable[[int, int], np.ndarray]:
        """Reads a stretch of the copies, each rotated by its shift, one after another."""
        size, edges = len(self), self._edges

        @functools.lru_cache(256)
        def arranged(shift: int) -> tuple[np.ndarray, np.ndarray]:
            """Where each stretch ends in the copy, and in the text."""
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
                pieces.append(self._files[file].read(source, source + count))
                start += count
            return np.concatenate(pieces)

        return read


def draw_shifts(size: int, passes: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(size, size=passes).tolist() if passes > 1 else [0]


@dataclasses.dataclass(frozen=True)
class RecordsOfIds(Records):
    """The batches that records of these `shifts` would hold. With None, each round draws one."""

    ids: Text
    shifts: Sequence[int] | None
    width: int

    @classmethod
    def as_if_written(
        cls, ids: Text, layout: RecordLayout, passes: int, seed: int
    ) -> "RecordsOfIds":
        shifts, width = draw_shifts(len(ids), passes, seed), layout.width(len(ids) * passes)
        return cls(layout.batch_size, layout.tgt_len, passes, ids, shifts, width)

    @classmethod
    def rotating(cls, ids: Text, layout: RecordLayout) -> "RecordsOfIds":
        """Every segment is whole: the few tokens that one round leaves out, another has."""
        width, length = layout.width(len(ids)), layout.tgt_len
        width = width // length * length + 1 if width >= length else width
        return cls(layout.batch_size, length, 1, ids, None, width)

    @property
    def num_batch(self) -> int:
        return -(-(self.width - 1) // self.tgt_len)

    def _round(self, skip: int, rows: slice, random: np.random.Generator) -> Iterator[Batch]:
        read = self.ids.copies(self.shifts or [int(random.integers(len(self.ids)))])
        length = self.tgt_len
        spacing = self.width if self.shifts else len(self.ids) // self.batch_size
        origins = range(0, self.batch_size * spacing, spacing)[rows]
        stride = length * max(1, _BLOCK_TOKENS // (len(origins) * length))
        for start in range(skip * length, self.width - 1, stride):
            stop = min(start + stride + 1, self.width)
            block = np.stack([read(origin + start, origin + stop) for origin in origins])
            for at in range(0, stop - start - 1, length):
                segment = block[:, at : at + length + 1]
                yield Batch(segment[:, :-1].copy(), segment[:, 1:].copy())


@dataclasses.dataclass(frozen=True)
class RecordFile:
    """`offsets` are where the blocks of `block_batches` batches start, then the file's size."""

    file: OpenFile
    num_batch: int
    block_batches: int
    offsets: Sequence[int]

    @property
    def path(self) -> Path:
        return self.file.path

    @classmethod
    def scan(cls, path: Path, layout: RecordLayout) -> "RecordFile":
        batch_size = layout.batch_size
        block_batches = max(1, _BLOCK_TOKENS // (batch_size * layout.tgt_len))
        file, offsets, count = OpenFile(path), [], 0
        with _naming(path):
            for offset in tfrecord.record_offsets(file.read_bytes, file.size):
                if count % (block_batches * batch_size) == 0:
                    offsets.append(offset)
                count += 1
            if count == 0 or count % batch_size:
                raise tfrecord.Damaged("is cut short")
        return cls(file, count // batch_size, block_batches, [*offsets, file.size])


@dataclasses.dataclass(frozen=True)
class StoredRecords(Records):
    """Several files are read in a new order in each round."""

    files: Sequence[RecordFile]
    vocab_size: int

    @property
    def num_batch(self) -> int:
        return sum(file.num_batch for file in self.files)

    def _round(self, skip: int, rows: slice, random: np.random.Generator) -> Iterator[Batch]:
        for index in random.permutation(len(self.files)):
            file = self.files[index]
            if skip < file.num_batch:
                yield from self._read(file, skip, rows)
            skip = max(0, skip - file.num_batch)

    def _read(self, file: RecordFile, start: int, rows: slice) -> Iterator[Batch]:
        first_block, skip = divmod(start, file.block_batches)
        with _naming(file.path):
            for block in range(first_block, len(file.offsets) - 1):
                size = file.offsets[block + 1] - file.offsets[block]
                if len(data := file.file.read_bytes(file.offsets[block], size)) < size:
                    raise tfrecord.Damaged("is cut short")
                examples = tfrecord.split_records(data)[skip * self.batch_size :]
                skip = 0
                # The last batch goes alone, as it may be the short one.
                for part in (examples[: -self.batch_size], examples[-self.batch_size :]):
                    if part:
                        yield from self._decode(part[rows], len(part) // self.batch_size)

    def _decode(self, examples: list[bytes], count: int) -> Iterator[Batch]:
        inputs, labels = tfrecord.decode(examples)
        if (length := inputs.shape[1]) > self.tgt_len:
            raise tfrecord.Damaged(f"holds segments of {length} tokens, not {self.tgt_len}")
        if (largest := max(inputs.max(), labels.max())) >= self.vocab_size:
            raise tfrecord.Damaged(
                f"holds the id {largest}, beyond the stated vocabulary of {self.vocab_size}"
            )
        return map(Batch, inputs.reshape(count, -1, length), labels.reshape(count, -1, length))

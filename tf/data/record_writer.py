"""Lays a split's ids out as rows of records, and recognizes records that were made of them."""

import dataclasses
import functools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ..console import progress_bar
from ..errors import UserError
from ..files import atomic_file
from .batches import RecordLayout, Records, Text, draw_shifts
from .ids import IdFile
from .parallel import map_in_processes
from .tfrecord import Encoder

_BLOCK_TOKENS = 2**19
_RECORD_OVERHEAD = 50  # Bytes of names, lengths and checksums.
_PAIR_BUCKETS = 1_048_573  # A prime.


@dataclasses.dataclass(frozen=True)
class RecordWriter:
    folder: Path
    layout: RecordLayout
    vocab_size: int
    seed: int

    def write_passes(self, ids: Text, passes: int) -> list[Path]:
        """One file. Several passes are copies of the split, each rotated by its own offset."""
        read = ids.copies(draw_shifts(len(ids), passes, self.seed))
        return [self._write("", read, len(ids) * passes)]

    def require_room(self, tokens: int) -> None:
        """Refuses records of so many tokens if they cannot fit, even at a byte for each id."""
        needed = 2 * tokens + _RECORD_OVERHEAD * tokens // self.layout.tgt_len
        existing = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if needed > (free := shutil.disk_usage(existing).free):
            raise UserError(
                f"The {self.layout.split} records need over {needed / 1e9:.1f} GB, and {existing}"
                f" has {free / 1e9:.1f} GB free. Make room, or lower --num_passes or --num_shuffle."
            )

    def write_shuffled(
        self, shards: Sequence[IdFile], boundary: int, shuffles: int, processes: int
    ) -> list[Path]:
        """`shuffles` files per shard, with its sentences in a new order in each."""
        write = functools.partial(self._write_shard, shards, boundary, shuffles)
        written = map_in_processes(write, len(shards), processes, "Writing shards")
        return [path for paths in written for path in paths]

    def _write_shard(
        self, shards: Sequence[IdFile], boundary: int, shuffles: int, number: int
    ) -> list[Path]:
        ids = shards[number].read(0, len(shards[number]))
        # A sentence has the boundary token at both ends.
        sentences = np.split(ids, np.flatnonzero(ids == boundary)[2::2])

        def write(shuffle: int) -> Path:
            order = np.random.default_rng([self.seed, number, shuffle]).permutation(len(sentences))
            shuffled = np.concatenate([sentences[index] for index in order])
            return self._write(f"-{number:03}-{shuffle:02}", lambda a, b: shuffled[a:b], len(ids))

        return [write(shuffle) for shuffle in range(shuffles)]

    def _write(self, shard: str, read: Callable[[int, int], np.ndarray], size: int) -> Path:
        batch_size, tgt_len = self.layout.batch_size, self.layout.tgt_len
        width = self.layout.width(size)
        path = self.folder / f"{self.layout.name(shard)}.tfrecords"
        encoder = Encoder(self.vocab_size)
        stride = tgt_len * max(1, _BLOCK_TOKENS // (batch_size * tgt_len))
        bar = progress_bar(f"Writing {path.name}", size, unit=" tokens", unit_scale=True)
        with bar, atomic_file(path) as file:
            for start in range(0, width - 1, stride):
                stop = min(start + stride + 1, width)
                rows = [read(row * width + start, row * width + stop) for row in range(batch_size)]
                file.write(encoder.encode(np.stack(rows), tgt_len))
                bar.update(batch_size * (stop - start - 1))
        return path


def made_from(records: Records, ids: Text) -> bool:
    """Whether records of unknown origin hold whole passes over `ids`.

    Each pass is rotated by an offset that nobody noted, so this compares how often each pair of
    neighbours occurs, which rotating and shuffling keep, and nearly any edit changes.
    """
    found = _count_pairs(records.batches())
    rows = records.batch_size
    width = int(found.sum()) // rows + 1
    passes = -(-width * rows // len(ids))
    if passes * len(ids) // rows != width:
        return False
    expected = _count_pairs(_neighbours(ids))
    seams = passes - 1
    return int(np.maximum(found - passes * expected, 0).sum()) <= seams


def _neighbours(ids: Text) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each id with the one after it, around the end."""
    before = ids.copies([0])(len(ids) - 1, len(ids))
    for block in ids.blocks():
        yield np.concatenate([before, block[:-1]]), block
        before = block[-1:]


def _count_pairs(pairs: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    counts = np.zeros(_PAIR_BUCKETS, np.int64)
    for first, second in pairs:
        np.add.at(counts, (first.astype(np.int64) * 2_654_435_761 + second) % _PAIR_BUCKETS, 1)
    return counts

"""Lays a split's ids out as batches, as NVIDIA's release does.

The ids are cut into `batch_size` long sequences. Each batch holds the next `tgt_len` ids of every
sequence, so a row of one batch continues the same row of the batch before, as the memory needs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..system.errors import UserError
from .id_files import Ids, ReadIds

_MAX_BATCH_TOKENS = 2**26
_BLOCK_TOKENS = 2**16  # Enough to hide NumPy's cost per call, and decoded in a few milliseconds.
_BLOCKS_IN_A_READ = 8


class Batch(NamedTuple):
    """Both are int32 [batch, length]. The last batch of an epoch may be shorter than the others."""

    inputs: np.ndarray
    labels: np.ndarray


class BatchShape(NamedTuple):
    """A split as `batch_size` sequences that advance by `tgt_len` tokens with each batch."""

    split: str
    batch_size: int
    tgt_len: int

    def name(self, shard: str = "") -> str:
        """Returns the stem of NVIDIA's file names, such as `train.bsz-32.tlen-192`."""
        return f"{self.split}{shard}.bsz-{self.batch_size}.tlen-{self.tgt_len}"

    @property
    def batches_in_a_block(self) -> int:
        """How many batches are encoded or decoded at once."""
        return max(1, _BLOCK_TOKENS // (self.batch_size * self.tgt_len))

    def sequence_length(self, tokens: int) -> int:
        """Returns the length of each sequence, or refuses a shape that does not fit `tokens`."""
        length = tokens // self.batch_size
        if length < 2:
            raise UserError(
                f"The {self.split} split is too short for a batch of {self.batch_size}: each"
                f" sequence needs two tokens. The largest batch size that fits is {tokens // 2}."
            )
        if self.batch_size * min(length, self.tgt_len) > _MAX_BATCH_TOKENS:
            raise UserError(
                f"A batch holds at most {_MAX_BATCH_TOKENS:,} tokens. Lower the batch size or"
                " --tgt_len."
            )
        return length

    def batch_count(self, sequence_length: int) -> int:
        """The last id of a sequence is only a label, and the last batch may be short."""
        return (sequence_length - 1 + self.tgt_len - 1) // self.tgt_len

    def windows(self, read: ReadIds, starts: range, length: int, step: int) -> Iterator[np.ndarray]:
        """Yields [sequences, step + 1] along sequences of `length` ids that begin at `starts`.

        The last column of a window is only a label, and is the first column of the next window.
        """
        read_length = _BLOCKS_IN_A_READ * self.batches_in_a_block * self.tgt_len
        for left in range(0, length - 1, read_length):
            right = min(left + read_length + 1, length)
            rows = np.stack([read(start + left, start + right) for start in starts])
            for column in range(0, right - left - 1, step):
                yield rows[:, column : column + step + 1]


# Yields one round of batches. It gets the number of batches to skip, the rows that are wanted, and
# random numbers for whatever differs from round to round.
ReadRound = Callable[[int, slice, np.random.Generator], Iterator[Batch]]


@dataclasses.dataclass(frozen=True)
class Records:
    """The batches of a split, from record files or straight from its ids.

    One round has `num_batch` batches, and is `passes` epochs if that is known.
    """

    batch_size: int
    tgt_len: int
    passes: int | None
    num_batch: int
    read_round: ReadRound

    def batches(
        self, start: int = 0, *, rank: int = 0, ranks: int = 1, repeat: bool = False, seed: int = 0
    ) -> Iterator[Batch]:
        """Yields the batches from number `start` on, with rows `rank`, `rank + ranks` and so on.

        `seed` and the round's number decide whatever differs from round to round.
        """
        if self.batch_size % ranks:
            raise UserError(
                f"A batch of {self.batch_size} cannot be divided evenly among {ranks} ranks."
                f" Choose a batch size that is a multiple of {ranks}."
            )
        first_round, skipped = divmod(start, self.num_batch)
        rounds = itertools.count(first_round) if repeat else range(first_round, 1)
        for round_number in rounds:
            random = np.random.default_rng([seed, round_number])
            yield from self.read_round(skipped, slice(rank, None, ranks), random)
            skipped = 0


def batches_of_ids(ids: Ids, shape: BatchShape, shifts: Sequence[int] = ()) -> Records:
    """Returns the batches that records would hold, with an epoch for each of `shifts`.

    Without `shifts`, a round is one epoch and draws a new shift.
    """
    _, batch_size, tgt_len = shape
    epochs = len(shifts) or 1
    spacing = shape.sequence_length(len(ids) * epochs)
    length = spacing
    if not shifts and length >= tgt_len:
        # Only whole segments. The few ids that one epoch leaves out are in another.
        length = length // tgt_len * tgt_len + 1

    def read_round(skipped: int, rows: slice, random: np.random.Generator) -> Iterator[Batch]:
        read = ids.epochs(shifts or [int(random.integers(len(ids)))])
        done = skipped * tgt_len
        starts = range(done, done + batch_size * spacing, spacing)[rows]
        for window in shape.windows(read, starts, length - done, tgt_len):
            yield Batch(inputs=window[:, :-1].copy(), labels=window[:, 1:].copy())

    return Records(batch_size, tgt_len, epochs, shape.batch_count(length), read_round)

"""Scores the batches of a split in order, several segments at a time. This needs no TensorFlow."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .runner import Scorer

IdsAndLabels = tuple[np.ndarray, np.ndarray]  # One segment, each [B, T].
_FIRST_TIMED_BATCHES = 10


class ScoredBatches(NamedTuple):
    """The result for some consecutive batches, which were scored together."""

    batches: int
    labels: np.ndarray  # [B, batches·T]
    losses: np.ndarray  # [B, batches·T]
    seconds: float


def score_batches(
    scorer: Scorer, batches: Iterable[IdsAndLabels], *, timed: bool = False
) -> Iterator[ScoredBatches]:
    """Scores `batches` from an empty memory, with the model's current weights.

    Scoring several batches together is faster, but hides the latency of one. With `timed`, the
    first ten batches, and one after each group, are therefore scored alone.
    """
    scorer.restore()
    for count, ids, labels in grouped_batches(batches, scorer.segments_at_once, timed=timed):
        started = time.perf_counter()
        losses = scorer.read(ids, labels).losses
        yield ScoredBatches(count, labels, losses, time.perf_counter() - started)


def grouped_batches(
    batches: Iterable[IdsAndLabels], group_size: int, *, timed: bool = False
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Joins up to `group_size` batches of one shape. Yields their number, ids and labels."""
    sizes: Iterable[int] = itertools.repeat(group_size)
    if timed:
        sizes = itertools.chain([1] * _FIRST_TIMED_BATCHES, itertools.cycle([group_size, 1]))
    remaining = iter(batches)
    for size in sizes:
        taken = list(itertools.islice(remaining, size))
        if not taken:
            return
        for _, same_shape in itertools.groupby(taken, key=lambda batch: batch[0].shape):
            ids, labels = zip(*same_shape, strict=True)
            yield len(ids), np.hstack(ids), np.hstack(labels)

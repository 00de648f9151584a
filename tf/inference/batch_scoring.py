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
    for group in _groups(iter(batches), scorer.segments_at_once, timed):
        ids = np.hstack([ids for ids, _ in group])
        labels = np.hstack([labels for _, labels in group])
        started = time.perf_counter()
        losses = scorer.read(ids, labels).losses
        yield ScoredBatches(len(group), labels, losses, time.perf_counter() - started)


def _groups(
    batches: Iterator[IdsAndLabels], size: int, timed: bool
) -> Iterator[list[IdsAndLabels]]:
    """Yields lists of up to `size` batches of one shape."""
    sizes: Iterable[int] = itertools.repeat(size)
    if timed:
        sizes = itertools.chain([1] * _FIRST_TIMED_BATCHES, itertools.cycle([size, 1]))
    for wanted in sizes:
        taken = list(itertools.islice(batches, wanted))
        if not taken:
            return
        for _, same_shape in itertools.groupby(taken, key=lambda batch: batch[0].shape):
            yield list(same_shape)

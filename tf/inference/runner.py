"""The one runner of all inference, and what a runtime must supply to it. No TensorFlow here.

A `Runtime` is a model's weights in some library. A `Runner` reads B texts with them, side by side,
and holds what those texts leave behind. Arrays are NumPy's: ids are int32 and all else is float32.
"""

import abc
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..config.model_options import ContextConfig, ModelConfig

PADDING = -1  # A label without a loss, or an id that fills a short segment.
_SOFTMAX_TOKENS = 1024

# The log-probabilities [rows, words] within a cluster, which are computed when it is asked for.
# Those of the head, cluster 0, end with one for each tail.
Clusters = Callable[[int], np.ndarray]


class Layout(NamedTuple):
    """The shape of a runner. A text starts on a memory of zeros, which `hide_empty` masks.

    `longest` promises that no text has more tokens, padding included, and that there will be no
    snapshot. A runtime may store less for it, or ignore it.
    """

    streams: int
    context: ContextConfig
    hide_empty: bool = False
    longest: int | None = None


class Reading(NamedTuple):
    """Each label's loss [B, length], and the last layer's output [B, length, D] if asked for."""

    losses: np.ndarray
    hidden: np.ndarray


class Runtime(abc.ABC):
    """`description` is for the log, such as "CPU, float32, xla execution"."""

    config: ModelConfig
    description: str
    is_amp = False
    max_logits = 2**24  # In one block of rows.
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    @abc.abstractmethod
    def runner(self, layout: Layout) -> "Runner":
        """A new one, at the start of its texts."""

    @abc.abstractmethod
    def cluster(self, number: int, hidden: np.ndarray) -> np.ndarray:
        """[rows, D] to [rows, words], as in `Clusters`, for any number of rows."""

    def losses(self, hidden: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[rows, D] and [rows] to [rows]. A tail is computed only for the rows that need it."""
        edges, found = self.config.edges, np.zeros(len(labels), np.float32)
        numbers = np.searchsorted(edges, labels, side="right") - 1
        in_head = np.where(numbers > 0, edges[1] + numbers - 1, labels)
        for number, (first, end) in enumerate(itertools.pairwise(edges)):
            targets = labels - first if number else in_head
            wanted = np.flatnonzero(numbers == number if number else labels != PADDING)
            for rows in self._blocks(wanted, end - first):
                log_probs = self.cluster(number, hidden[rows])
                found[rows] -= log_probs[np.arange(len(rows)), targets[rows]]
        return found

    def distributions(self, hidden: np.ndarray) -> Iterator[np.ndarray]:
        """[rows, D] to the log-probabilities of the whole vocabulary, a block of rows at a time."""
        for rows in self._blocks(hidden, self.config.vocab_size):
            yield whole_distribution(functools.partial(self.cluster, hidden=rows), self.config)

    def _blocks(self, rows: np.ndarray, words: int) -> Iterator[np.ndarray]:
        size = max(1, self.max_logits // words)
        return (rows[start : start + size] for start in range(0, len(rows), size))


class Runner(abc.ABC):
    """A runtime supplies `advance`, `snapshot` and `restore`. It may make the others quicker."""

    def __init__(self, runtime: Runtime, layout: Layout) -> None:
        self.runtime, self.layout = runtime, layout
        # A CPU reads a long table more slowly than it multiplies by it, so rare words wait for
        # those of the next segments.
        self.segments_at_once = max(1, _SOFTMAX_TOKENS // (layout.streams * layout.context.tgt_len))

    @abc.abstractmethod
    def advance(self, ids: np.ndarray) -> np.ndarray:
        """Reads one segment [B, 1 to tgt_len], and returns the last layer's output [B, T, D]."""

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """The texts' state: a nest, which later reading leaves alone and only `restore` opens."""

    @abc.abstractmethod
    def restore(self, state: Any = None) -> None:
        """Goes back to the start of a text, or to a snapshot.

        That may be another runner's with the same `mem_len`, of these streams or of one for all.
        """

    def read(
        self, ids: np.ndarray, labels: np.ndarray | None = None, *, hidden: bool = False
    ) -> Reading:
        """Goes on with `ids` [B, any length]. What was not asked for has the width 0."""
        streams, length = ids.shape
        width, segment = self.runtime.config.d_model, self.layout.context.tgt_len
        losses = np.zeros((streams, 0 if labels is None else length), np.float32)
        outputs = np.empty((streams, length, width * hidden), np.float32)
        for part in spans(length, segment * self.segments_at_once):
            if labels is not None and not hidden:
                losses[part] = self.losses(ids[part], labels[part])
                continue
            output = self._outputs(ids[part])
            if hidden:
                outputs[part] = output
            if labels is not None:
                losses[part] = self._softmax(output, labels[part])
        return Reading(losses, outputs)

    def losses(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Reads up to `segments_at_once` segments, of which only the losses are wanted."""
        return self._softmax(self._outputs(ids), labels)

    def step(self, ids: np.ndarray) -> Clusters:
        """Reads one token of each stream, [B], and returns the distribution of the next."""
        hidden = self.advance(ids[:, None])[:, 0]
        return functools.cache(lambda number: self.runtime.cluster(number, hidden))

    def prefill(self, ids: np.ndarray) -> None:
        """Reads prompts [B, any length] that `step` will go on from."""
        self.read(ids)

    def _outputs(self, ids: np.ndarray) -> np.ndarray:
        segments = spans(ids.shape[1], self.layout.context.tgt_len)
        return np.concatenate([self.advance(ids[part]) for part in segments], 1)

    def _softmax(self, output: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows = output.reshape(-1, output.shape[-1])
        return self.runtime.losses(rows, labels.ravel().astype(np.int32)).reshape(labels.shape)


class Scorer(Protocol):
    """What a runner, the continuous cache and dynamic evaluation have in common."""

    segments_at_once: int

    def read(
        self, ids: np.ndarray, labels: np.ndarray | None = None, *, hidden: bool = False
    ) -> Reading: ...

    def restore(self) -> None: ...


class Scored(NamedTuple):
    """What one reading of so many `batches` found."""

    batches: int
    labels: np.ndarray
    losses: np.ndarray
    seconds: float


def score_batches(
    runner: Scorer, batches: Iterable[tuple[np.ndarray, np.ndarray]], *, timed: bool = False
) -> Iterator[Scored]:
    """From a text's start and with today's weights. A batch is the ids and labels of one segment.

    If `timed`, some are read alone, for their latency.
    """
    runner.restore()
    for group in _grouped(iter(batches), runner.segments_at_once, timed=timed):
        ids, labels = map(np.hstack, zip(*group, strict=True))
        started = time.perf_counter()
        losses = runner.read(ids, labels).losses
        yield Scored(len(group), labels, losses, time.perf_counter() - started)


def _grouped(
    batches: Iterator[tuple[np.ndarray, np.ndarray]], size: int, *, timed: bool
) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Groups of up to `size` batches of one shape. If `timed`, ten alone, and one after each."""
    yield from ([batch] for batch in itertools.islice(batches, 10 * timed))
    turns = zip(itertools.cycle([0] * size + [1] * (1 if timed else size)), batches)
    for _, group in itertools.groupby(turns, lambda turn: (turn[0], turn[1][0].shape)):
        yield [batch for _, batch in group]


def whole_distribution(cluster: Clusters, config: ModelConfig) -> np.ndarray:
    """[rows, V]"""
    head, words = cluster(0), config.edges[1]
    tails = [head[:, words + i, None] + cluster(i + 1) for i in range(len(config.edges) - 2)]
    return np.concatenate([head[:, :words], *tails], 1)


def spans(length: int, size: int) -> list[tuple[slice, slice]]:
    """Cuts arrays [B, length, ...] into parts of `size` tokens."""
    return [np.s_[:, start : min(start + size, length)] for start in range(0, length, size)]


def padded(ids: np.ndarray, length: int) -> np.ndarray:
    """A short segment at full length, so that it needs no program of its own."""
    whole = np.full((len(ids), length), PADDING, np.int32)
    whole[:, : ids.shape[1]] = ids
    return whole

"""The interface between inference and the library that runs the model. This needs no TensorFlow.

An `InferenceBackend` holds a model's weights, in TensorFlow or in ONNX Runtime. It makes `Runner`s.
A runner reads a batch of texts side by side, and keeps their KV cache. Scoring, generation and
evaluation use only these two classes. All arrays are NumPy's: ids are int32, and the rest float32.

For each token, a runner gives an *output*, from which the backend computes the next token's
distribution. Its first D numbers are the last layer's hidden state. A match model adds thousands
more, so ask for outputs only if you need whole distributions, and for few tokens at a time.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..config.model_options import ContextConfig, ModelConfig
from ..nn.padding import PADDING

# A CPU takes longer to read a large tail of the softmax than to multiply a few rows by it. So the
# softmax waits until it has about this many tokens, from several segments.
_TOKENS_PER_SOFTMAX = 1024
# With fewer tokens in a call, launching the work takes much of the time.
_TOKENS_PER_CALL = 256
_FEWEST_LONG_SEGMENTS = 4  # A shorter text would lose more by padding than it gains.

# Gives the log-probabilities [rows, size] within one cluster of the adaptive softmax, and
# computes a cluster only when it is asked for. Cluster 0 ends with an output for each other
# cluster.
LazyClusters = Callable[[int], np.ndarray]


class RunnerConfig(NamedTuple):
    """The shape of a runner.

    A text starts on a memory of zeros, which `hide_empty` masks. `max_length` promises that no text
    has more tokens, padding included, and that no snapshot is taken. A backend may then store less.
    """

    batch_size: int
    context: ContextConfig
    hide_empty: bool = False
    max_length: int | None = None


class ReadResult(NamedTuple):
    """What `Runner.read` returns. An array that was not asked for is empty."""

    losses: np.ndarray  # [B, length]
    hidden: np.ndarray  # [B, length, D]: the last layer's output
    outputs: np.ndarray = np.zeros(0, np.float32)  # [B, length, d_output]: the softmax's input


class InferenceBackend(abc.ABC):
    """A model's weights in some library."""

    config: ModelConfig
    description: str  # For the log, such as "CPU, float32, xla execution".
    is_amp = False
    max_logits = 2**24  # In one block of rows.
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)

    @abc.abstractmethod
    def runner(self, config: RunnerConfig) -> "Runner":
        """Returns a new runner, at the start of its texts."""

    @property
    def for_decoding(self) -> "InferenceBackend":
        """The backend that reads single tokens of this model the fastest."""
        return self

    @abc.abstractmethod
    def cluster_log_probs(self, cluster: int, outputs: np.ndarray) -> np.ndarray:
        """Returns the distribution [rows, size] within one cluster, for any number of rows."""

    def losses(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns each label's loss. A tail cluster is computed only for the rows that need it."""
        edges = self.config.cluster_edges
        cluster_of_label = np.searchsorted(edges, labels, side="right") - 1
        head_targets = np.where(cluster_of_label > 0, edges[1] + cluster_of_label - 1, labels)
        losses = np.zeros(len(labels), np.float32)
        for cluster, (start, end) in enumerate(itertools.pairwise(edges)):
            targets = labels - start if cluster else head_targets
            is_needed = cluster_of_label == cluster if cluster else labels != PADDING
            for rows in self._in_blocks(np.flatnonzero(is_needed), end - start):
                log_probs = self.cluster_log_probs(cluster, outputs[rows])
                losses[rows] -= log_probs[np.arange(len(rows)), targets[rows]]
        return losses

    def distributions(self, outputs: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the log-probabilities of the whole vocabulary, for a block of rows at a time."""
        for block in self._in_blocks(outputs, self.config.vocab_size):
            clusters = functools.partial(self.cluster_log_probs, outputs=block)
            yield whole_distribution(clusters, self.config)

    def _in_blocks(self, rows: np.ndarray, logits_per_row: int) -> Iterator[np.ndarray]:
        size = max(1, self.max_logits // logits_per_row)
        return (rows[start : start + size] for start in range(0, len(rows), size))


class Runner(abc.ABC):
    """Reads B texts side by side, and remembers them.

    A backend must write `read_segment`, `snapshot` and `restore`. It may override other methods
    with faster ones.
    """

    def __init__(self, backend: InferenceBackend, config: RunnerConfig) -> None:
        self.backend = backend
        self.config = config
        tokens_per_segment = config.batch_size * config.context.tgt_len
        self.segments_at_once = max(1, _TOKENS_PER_SOFTMAX // tokens_per_segment)

    @abc.abstractmethod
    def read_segment(self, ids: np.ndarray) -> np.ndarray:
        """Reads ids [B, T], with T up to `tgt_len`. Returns the outputs [B, T, d_output]."""

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """Returns a copy of the KV cache, which only `restore` can use."""

    @abc.abstractmethod
    def restore(self, snapshot: Any = None) -> None:
        """Goes back to a snapshot, or without one to the start of a text.

        The snapshot may come from another runner with the same `mem_len`. If that runner read a
        single text, every sequence of this one continues it.
        """

    def read(
        self,
        ids: np.ndarray,
        labels: np.ndarray | None = None,
        *,
        hidden: bool = False,
        outputs: bool = False,
    ) -> ReadResult:
        """Reads ids [B, any length]. Returns the labels' losses, and what else is asked for."""
        batch_size, length = ids.shape
        model = self.backend.config
        losses = np.zeros((batch_size, 0 if labels is None else length), np.float32)
        width = model.d_output if outputs else model.d_model if hidden else 0
        kept = np.empty((batch_size, length, width), np.float32)
        for part in column_slices(length, self.config.context.tgt_len * self.segments_at_once):
            if labels is not None and not width:
                losses[part] = self.losses(ids[part], labels[part])
                continue
            part_outputs = self._read_segments(ids[part])
            kept[part] = part_outputs[..., :width]
            if labels is not None:
                losses[part] = self._losses_of(part_outputs, labels[part])
        return ReadResult(losses, kept[..., : model.d_model], kept if outputs else kept[..., :0])

    def losses(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Reads up to `segments_at_once` segments, of which only the losses are needed."""
        return self._losses_of(self._read_segments(ids), labels)

    def prefill(self, ids: np.ndarray) -> None:
        """Reads prompts [B, any length] into the KV cache, for `decode` to continue."""
        self.read(ids)

    def decode(self, ids: np.ndarray) -> LazyClusters:
        """Reads one token of each text, [B], and returns the distribution of the next tokens."""
        outputs = self.read_segment(ids[:, None])[:, 0]
        return functools.cache(lambda cluster: self.backend.cluster_log_probs(cluster, outputs))

    def _read_segments(self, ids: np.ndarray) -> np.ndarray:
        segments = column_slices(ids.shape[1], self.config.context.tgt_len)
        return np.concatenate([self.read_segment(ids[segment]) for segment in segments], axis=1)

    def _losses_of(self, output: np.ndarray, labels: np.ndarray) -> np.ndarray:
        rows = output.reshape(-1, output.shape[-1])
        return self.backend.losses(rows, labels.ravel().astype(np.int32)).reshape(labels.shape)


class Scorer(Protocol):
    """What a runner has in common with the continuous cache and with dynamic evaluation."""

    segments_at_once: int

    def read(
        self,
        ids: np.ndarray,
        labels: np.ndarray | None = None,
        *,
        hidden: bool = False,
        outputs: bool = False,
    ) -> ReadResult: ...

    def restore(self) -> None: ...


def with_long_segments(context: ContextConfig, batch_size: int, length: float) -> ContextConfig:
    """Returns a context that reads texts of `length` tokens sooner, with the same results.

    With `same_length`, a token sees the same tokens wherever its segment starts. So a small batch
    can have longer segments.
    """
    tgt_len = max(context.tgt_len, _TOKENS_PER_CALL // batch_size)
    if not context.same_length or length < _FEWEST_LONG_SEGMENTS * tgt_len:
        return context
    return dataclasses.replace(context, tgt_len=tgt_len)


def whole_distribution(clusters: LazyClusters, config: ModelConfig) -> np.ndarray:
    """Joins the clusters into the log-probabilities of the whole vocabulary, [rows, V]."""
    head = clusters(0)
    head_tokens = config.cluster_edges[1]
    parts = [head[:, :head_tokens]]
    for tail in range(1, len(config.cluster_sizes)):
        parts.append(head[:, head_tokens + tail - 1, None] + clusters(tail))
    return np.concatenate(parts, axis=1)


def column_slices(length: int, size: int) -> list[tuple[slice, slice]]:
    """Returns the indices that split arrays [B, length, ...] into parts of `size` tokens."""
    return [np.s_[:, start : min(start + size, length)] for start in range(0, length, size)]

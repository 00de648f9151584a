"""Runs a TensorFlow model so that its insides show: any layer's output, and attention weights.

These are programs of their own, so ordinary scoring pays nothing for them. The letters for shapes
are those of model.py.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ..config.model_options import ContextConfig
from ..model import (
    Attended,
    Layer,
    SegmentMemory,
    TransformerXL,
    attention_mask,
    key_distances,
    positional_encoding,
    update_memory,
)
from ..nn.padding import PADDING, padded
from ..nn.transfer import to_device
from ..nn.weights import LayerWeights
from .kv_cache import KVCache
from .runner import Runner, RunnerConfig
from .tensorflow_backend import TensorFlowBackend, graph_function


class FirstLayersRunner(Runner):
    """Runs only the first `depth` layers, so its hidden states are those of that layer.

    `depth` may change between texts. The layer is compiled once for all depths.
    """

    def __init__(self, backend: TensorFlowBackend, config: RunnerConfig) -> None:
        super().__init__(backend, config)
        self.depth = 0
        self._model = backend.model
        self._cache = KVCache(backend.model, config)
        self._hidden_states = graph_function(self._run_layers)

    def read_segment(self, ids: np.ndarray) -> np.ndarray:
        batch_size, length = ids.shape
        tgt_len = self.config.context.tgt_len
        hidden: np.ndarray = self._hidden_states(padded(ids, tgt_len), self.depth).numpy()
        return hidden.reshape(batch_size, tgt_len, -1)[:, :length]

    def snapshot(self) -> Any:
        return self._cache.snapshot()

    def restore(self, snapshot: Any = None) -> None:
        if snapshot is None:
            self._cache.reset()
        else:
            self._cache.restore(snapshot)

    def _run_layers(self, ids: tf.Tensor, depth: int) -> tf.Tensor:
        layers = self._model.compute_weights.layers()[:depth]
        return tf.cast(self._cache(to_device(ids), layers).hidden, tf.float32)


class AttentionRecorder:
    """Reads one text segment by segment, and gives the attention weights of each segment.

    It uses the paper's memory and not the KV cache, so the keys stay in the order of the text.
    """

    def __init__(self, model: TransformerXL, context: ContextConfig, hide_empty: bool) -> None:
        self._model = model
        self._context = context
        self._hide_empty = hide_empty
        self._segment = graph_function(self._run_segment)
        self._layer = graph_function(self._run_layer)

    def read(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Yields [n_layer, N, T, M + T] for each segment. The last one ends in padding."""
        config = self._model.config
        tgt_len = self._context.tgt_len
        shape = (1, self._context.mem_len, config.d_model)
        memories = [tf.zeros(shape, self._model.execution.dtype)] * config.n_layer
        history = np.pad(ids.astype(np.int64), (config.ids_before, 0), constant_values=PADDING)
        for start in range(0, len(ids), tgt_len):
            segment = padded(ids[None, start : start + tgt_len], tgt_len)
            recent_ids = history[None, start : start + config.ids_before]
            tokens_read = tf.constant(start, tf.int64)
            weights, memories = self._segment(segment, recent_ids, memories, tokens_read)
            yield weights.numpy()

    def _run_segment(
        self, ids: tf.Tensor, recent_ids: tf.Tensor, memories: list[tf.Tensor], position: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        model = self._model
        context = self._context
        keys = context.mem_len + context.tgt_len
        encoding = positional_encoding(keys, model.config.d_model, context.clamp_len)
        encoding = tf.cast(encoding, model.execution.dtype)
        distances = key_distances(context.mem_len, context.tgt_len)
        visible = attention_mask(distances, context, position if self._hide_empty else None)

        hidden, _ = model.embedding(to_device(ids), recent_ids)
        all_weights = []
        new_memories = []
        length = tf.constant(context.tgt_len, tf.int64)
        for layer, memory in zip(model.compute_weights.layers(), memories, strict=True):
            new_memories.append(update_memory(memory, hidden[None], length))
            hidden, weights = self._layer(layer, hidden, SegmentMemory(memory, encoding, visible))
            all_weights.append(weights[:, 0])
        return tf.cast(tf.stack(all_weights), tf.float32), new_memories

    def _run_layer(
        self, weights: LayerWeights, hidden: tf.Tensor, memory: SegmentMemory
    ) -> tuple[tf.Tensor, tf.Tensor]:
        recording = _RecordingMemory(memory)
        hidden = Layer(self._model.config, weights)(hidden, recording)
        return hidden, recording.attended.attention_weights


@dataclasses.dataclass
class _RecordingAttended(Attended):
    attention_weights: tf.Tensor | None = None  # [N, B, T, K]

    def sum_values(self, weights: tf.Tensor) -> tf.Tensor:
        self.attention_weights = weights
        return super().sum_values(weights)


class _RecordingMemory:
    """A `Memory` through which the layer's attention weights can be read afterwards."""

    attended: _RecordingAttended

    def __init__(self, memory: SegmentMemory) -> None:
        self._memory = memory
        self.batch_size = memory.batch_size

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        self.attended = _RecordingAttended(**vars(self._memory.extend(layer, keys, values)))
        return self.attended

"""The forward pass of inference, on keys, values and positions that are computed only once.

Each layer's keys and values lie in a ring of K = mem_len + tgt_len slots: token t is in slot t mod K.
A segment overwrites the oldest slots in place, so nothing is ever shifted or copied. Attention does
not care in which order its keys come, as long as the positions and the mask come in the same one.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..config import ContextConfig
from ..fused import kernel
from ..model import (
    Attended,
    LayerWeights,
    TransformerXL,
    decoder_layer,
    keys_and_values,
    position_encodings,
    project_positions,
)


class LayerCache(NamedTuple):
    keys: tf.Variable  # [N, B, K, H]
    values: tf.Variable  # [N, B, K, H]
    positions: tf.Variable  # [N, distinct distances, H]


class CachedModel(tf.Module):
    """Reads `rows` texts side by side, in segments of up to `context.tgt_len` tokens.

    A text starts on a memory of zeros, as in training, unless `hide_empty` masks those slots.
    """

    def __init__(
        self, model: TransformerXL, rows: int, context: ContextConfig, *, hide_empty: bool = False
    ) -> None:
        super().__init__()
        self.model, self.context, self.hide_empty = model, context, hide_empty
        config, dtype = model.config, model.execution.dtype
        self.slots = context.mem_len + context.tgt_len
        # All distances past clamp_len look alike.
        self._distances = min(
            self.slots, context.clamp_len + 1 if context.clamp_len > 0 else self.slots
        )
        ring = (config.n_head, rows, self.slots, config.d_head)
        table = (config.n_head, self._distances, config.d_head)
        self.layers = tuple(
            LayerCache(*(tf.Variable(tf.zeros(shape, dtype)) for shape in (ring, ring, table)))
            for _ in range(config.n_layer)
        )
        self.seen = tf.Variable(0, dtype=tf.int64)
        self._layer = tf.function(
            self._cached_layer, jit_compile=model.execution.xla, autograph=False
        )
        self.refresh_positions()

    def refresh_positions(self) -> None:
        """Call this when the weights have changed."""
        encodings = position_encodings(np.arange(self._distances), self.model.config.d_model, -1)
        encodings = tf.cast(encodings, self.model.execution.dtype)
        for i, layer in enumerate(self.layers):
            layer.positions.assign(project_positions(self.model.layer_weights(i), encodings))

    def reset(self) -> None:
        """Forgets the texts."""
        self.seen.assign(0)
        if not self.hide_empty:
            for layer in self.layers:
                layer.keys.assign(tf.zeros_like(layer.keys))
                layer.values.assign(tf.zeros_like(layer.values))

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        """The next segment's ids [B, T] to its last hidden states [B·T, D]."""
        length = ids.shape[1]
        slots, distances, visible = self._geometry(self.seen.read_value(), length)
        hidden = tf.reshape(self.model.embedding(ids), [-1, self.model.config.d_model])
        for i, cache in enumerate(self.layers):
            hidden = self._layer(
                self.model.layer_weights(i), cache, hidden, slots, distances, visible
            )
        self.seen.assign_add(length)
        return hidden

    @kernel
    def _geometry(self, seen: tf.Tensor, length: int) -> list[tf.Tensor]:
        """The segment's slots [T], the distances of `Attended.positions`, and the mask [T, K]."""
        query = tf.range(length, dtype=tf.int64)[:, None]
        distance = (seen + query - tf.range(self.slots, dtype=tf.int64)) % self.slots
        # A later token of this segment lands beyond mem_len + query, and so is hidden too.
        reach = self.context.mem_len + (0 if self.context.same_length else query)
        if self.hide_empty:
            reach = tf.minimum(tf.cast(reach, tf.int64), seen + query)
        by_column = (seen + length - tf.range(self.slots + length, dtype=tf.int64)) % self.slots
        slots = (seen + query[:, 0]) % self.slots
        return [slots, tf.minimum(by_column, self._distances - 1), distance <= reach]

    def _cached_layer(
        self,
        w: LayerWeights,
        cache: LayerCache,
        hidden: tf.Tensor,
        slots: tf.Tensor,
        distances: tf.Tensor,
        visible: tf.Tensor,
    ) -> tf.Tensor:
        _store(cache.keys, cache.values, keys_and_values(w, hidden, cache.keys.shape[1]), slots)
        keys, values, positions = (tf.convert_to_tensor(variable) for variable in cache)
        attended = Attended(keys, values, tf.gather(positions, distances, axis=1), visible)
        return decoder_layer(w, hidden, attended, self.model.config.layer_norm_epsilon)


@kernel
def _store(keys: tf.Variable, values: tf.Variable, new: tf.Tensor, slots: tf.Tensor) -> None:
    """Under XLA this writes in place."""
    heads, rows, size, width = keys.shape
    indices = tf.reshape(tf.range(heads * rows, dtype=tf.int64)[:, None] * size + slots, [-1, 1])
    for ring, part in zip((keys, values), tf.unstack(new), strict=True):
        flat = tf.reshape(ring, [-1, width])
        flat = tf.tensor_scatter_nd_update(flat, indices, tf.reshape(part, [-1, width]))
        ring.assign(tf.reshape(flat, ring.shape))

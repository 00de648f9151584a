"""The KV cache: the forward pass of inference, which computes each key and value only once.

Each layer's keys and values lie in a circular buffer of K = mem_len + tgt_len slots, with token t
in slot t mod K. A segment overwrites the oldest slots in place, so nothing is ever shifted or
copied. Attention does not depend on the order of its keys, as long as the positions and the mask
are in the same order. Decoding is the case of a segment of one token. There, `tgt_len` is only the
length of the segments in which the prompt is read: see `_context_for_decoding` in text_model.py.

The projected positional encoding is cached too. The letters for shapes are those of model.py.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..model import (
    Attended,
    Layer,
    TransformerXL,
    attention_mask,
    positional_encoding,
    update_memory,
)
from ..nn.fused_ops import xla_function
from ..nn.match_model import Matches
from ..nn.padding import PADDING
from ..nn.weights import LayerWeights
from .runner import RunnerConfig


class CacheSnapshot(NamedTuple):
    """A copy of what a KV cache remembers, from which any cache with its `mem_len` can go on."""

    keys_and_values: list[tf.Tensor]  # Two for each layer, each [N, B, M, H], oldest first.
    tokens_read: int
    recent_ids: tf.Tensor  # [B, config.ids_before]


class SegmentSlots(NamedTuple):
    """Where one segment lies in the circular buffers. This is the same for all layers."""

    rows: tf.Tensor  # [N·B·T, 1]: the rows of a buffer that the segment overwrites
    visible: tf.Tensor  # [T, K]
    position_order: tf.Tensor | None  # See `CachedAttended`.


class SegmentStates(NamedTuple):
    """The result of reading a segment, which the model's output layer turns into probabilities."""

    hidden: tf.Tensor  # [B·T, D]
    matches: Matches | None  # If the model has a match model.


class KVCache:
    """Reads a batch of texts segment by segment, and keeps their keys and values."""

    def __init__(self, model: TransformerXL, config: RunnerConfig) -> None:
        self._model = model
        self._config = config
        context = config.context
        self._slots = context.mem_len + context.tgt_len
        # Short texts never reach the later slots. Those would stay zeros, so they are not stored.
        self._stored_slots = min(config.max_length or self._slots, self._slots)
        self._max_distance = self._slots
        if context.clamp_len > 0:  # All greater distances share this one's encoding.
            self._max_distance = min(self._slots, context.clamp_len)

        # A buffer is the matrix [N·B·slots, H], because XLA copies what it reshapes before a
        # scatter.
        shape = (model.config.n_head * config.batch_size * self._stored_slots, model.config.d_head)
        self._buffers = [
            [tf.Variable(tf.zeros(shape, model.execution.dtype)) for _ in ("keys", "values")]
            for _ in range(model.config.n_layer)
        ]
        self._positions = tf.Variable(self._project_positions())  # [n_layer, N, R, H]
        self._tokens_read = tf.Variable(0, dtype=tf.int64)
        recent_ids_shape = (config.batch_size, model.config.ids_before)
        self._recent_ids = tf.Variable(np.full(recent_ids_shape, PADDING, np.int64))

        uses_xla = model.execution.xla_inference
        self._begin = xla_function(self._begin_segment) if uses_xla else self._begin_segment
        self._layer = tf.function(self._run_layer, jit_compile=uses_xla, autograph=False)

    def __call__(
        self, ids: tf.Tensor, layers: Sequence[LayerWeights] | None = None
    ) -> SegmentStates:
        """Reads the next segment's ids [B, T], which may end in padding.

        Inside an XLA program, pass the `layers` in from outside, where slicing them copies nothing.
        To get an earlier layer's output, pass only the first few.
        """
        (hidden, matches), all_positions, slots = self._begin(ids)
        if layers is None:
            layers = self._model.compute_weights.layers()
        by_layer = zip(layers, self._buffers, tf.unstack(all_positions), strict=False)
        for weights, buffers, positions in by_layer:
            memory = CachedMemory(self._config.batch_size, buffers, positions, slots)
            hidden = self._layer(weights, hidden, memory)
        return SegmentStates(hidden, matches)

    def reset(self) -> None:
        """Forgets the texts, so that the next segment starts on a memory of zeros."""
        self._tokens_read.assign(0)
        self._recent_ids.assign(np.full(self._recent_ids.shape, PADDING))
        for buffer in tf.nest.flatten(self._buffers):
            buffer.assign(tf.zeros(buffer.shape, buffer.dtype))

    def refresh_positions(self) -> None:
        """Projects the positional encoding again. Call this when the weights have changed."""
        self._positions.assign(self._project_positions())

    def snapshot(self) -> CacheSnapshot:
        """Copies the last `mem_len` keys and values. The cache must have no `max_length`."""
        tokens_read = int(self._tokens_read)
        slots = np.arange(tokens_read - self._config.context.mem_len, tokens_read) % self._slots
        shape = [self._model.config.n_head, self._config.batch_size, self._slots, -1]
        copies = [
            tf.gather(tf.reshape(buffer, shape), slots, axis=2)
            for buffer in tf.nest.flatten(self._buffers)
        ]
        return CacheSnapshot(copies, tokens_read, self._recent_ids.read_value())

    def restore(self, snapshot: CacheSnapshot) -> None:
        """Goes on from a snapshot. If that has a single text, every sequence gets a copy of it."""
        context = self._config.context
        self._tokens_read.assign(snapshot.tokens_read)
        self._recent_ids.assign(np.broadcast_to(snapshot.recent_ids, self._recent_ids.shape))
        oldest_slot = (snapshot.tokens_read - context.mem_len) % self._slots
        age_order_of_slots = (np.arange(self._slots) - oldest_slot) % self._slots
        buffers = tf.nest.flatten(self._buffers)
        for buffer, saved in zip(buffers, snapshot.keys_and_values, strict=True):
            saved = tf.cast(saved, buffer.dtype)  # The snapshot may be in another precision.
            with_free_slots = tf.pad(saved, [[0, 0], [0, 0], [0, context.tgt_len], [0, 0]])
            by_slot = tf.gather(with_free_slots, age_order_of_slots, axis=2)
            copies = self._config.batch_size // saved.shape[1]
            buffer.assign(tf.reshape(tf.tile(by_slot, [1, copies, 1, 1]), buffer.shape))

    def _begin_segment(self, ids: tf.Tensor) -> tuple[SegmentStates, tf.Tensor, SegmentSlots]:
        """Returns the embeddings, and the positions and the slots that all layers need."""
        tokens_read = self._tokens_read.read_value()
        length = tf.reduce_sum(tf.cast(ids[0] != PADDING, tf.int64))
        self._tokens_read.assign_add(length)
        recent_ids = None
        if self._model.config.ids_before:
            recent_ids = self._recent_ids.read_value()
            self._recent_ids.assign(update_memory(recent_ids, tf.cast(ids, tf.int64), length))

        embedded = SegmentStates(*self._model.embedding(ids, recent_ids))

        tgt_len = ids.shape[1]
        new_slots = (tokens_read + _range(tgt_len)) % self._slots  # [T]
        heads_and_sequences = _range(self._model.config.n_head * self._config.batch_size)
        rows = heads_and_sequences[:, None] * self._stored_slots + new_slots

        # The distance to a future token of the segment wraps around to beyond the memory, so
        # the mask hides it.
        distances = (new_slots[:, None] - _range(self._slots)) % self._slots  # [T, K]
        filled_slots = tokens_read if self._config.hide_empty else None
        visible = attention_mask(distances, self._config.context, filled_slots)

        positions, position_order = self._positions_for_slots(tokens_read, tgt_len)
        return embedded, positions, SegmentSlots(tf.reshape(rows, [-1, 1]), visible, position_order)

    def _positions_for_slots(
        self, tokens_read: tf.Tensor, tgt_len: int
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the positions, and the order to read them in unless they are already in it.

        `relative_shift` gives query i the column T - i + j for slot j. So each column must hold the
        distance that such a pair has in the circular buffer.
        """
        columns = _range(self._slots + tgt_len)
        distances = (tokens_read + tgt_len - columns) % self._slots
        order = tf.maximum(self._max_distance - distances, 0)

        # Reorder whichever is smaller: the positions, or the scores for them. A GPU always takes
        # the positions, because one launch then does it for all layers.
        queries = self._config.batch_size * tgt_len
        if queries >= self._model.config.d_head or self._model.execution.xla:
            return tf.gather(self._positions.value(), order, axis=2), None
        return self._positions.value(), order

    def _run_layer(
        self, weights: LayerWeights, hidden: tf.Tensor, memory: "CachedMemory"
    ) -> tf.Tensor:
        is_one_token = hidden.shape[0] == 1
        layer = BandedLayer if is_one_token and self._model.execution.banded_decoding else Layer
        return layer(self._model.config, weights)(hidden, memory)

    def _project_positions(self) -> tf.Tensor:
        config = self._model.config
        encoding = positional_encoding(self._max_distance, config.d_model, clamp_len=-1)
        encoding = tf.cast(encoding, self._model.execution.dtype)
        layers = self._model.compute_weights.layers()
        return tf.stack([Layer(config, weights).project_positions(encoding) for weights in layers])


class CachedMemory(NamedTuple):
    """One layer's part of a KV cache, as the `Memory` of model.py."""

    batch_size: int
    buffers: list[tf.Variable]  # The keys and the values.
    positions: tf.Tensor  # [N, R, H]
    slots: SegmentSlots

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        """Writes the segment's keys and values into the buffers, and attends to all slots."""
        keys, values, value_offset = relative_to_empty_memory(layer, keys, values)
        _write_rows(self.buffers, [keys, values], self.slots.rows)
        n_head, batch_size, _, d_head = keys.shape
        keys, values = (
            tf.reshape(buffer, [n_head, batch_size, -1, d_head]) for buffer in self.buffers
        )
        return CachedAttended(
            keys,
            values,
            self.positions,
            self.slots.visible,
            self.slots.position_order,
            value_offset,
        )


@dataclasses.dataclass
class CachedAttended(Attended):
    """The products of attention, with three savings that only a cache allows.

    - Slots at the end that no text reaches are not stored, so there may be fewer than K keys.
    - With a `position_order`, the few scores are reordered in place of the many positions.
    - With a `value_offset`, the values are stored without it: see `relative_to_empty_memory`.
    """

    position_order: tf.Tensor | None = None
    value_offset: tf.Tensor | None = None  # [N, 1, 1, H]

    def dot_keys(self, queries: tf.Tensor) -> tf.Tensor:
        scores = super().dot_keys(queries)
        unstored_slots = self.visible.shape[1] - self.keys.shape[2]
        if unstored_slots:  # Their keys are zeros, and so are their scores.
            scores = tf.pad(scores, [[0, 0], [0, 0], [0, 0], [0, unstored_slots]])
        return scores

    def dot_positions(self, queries: tf.Tensor) -> tf.Tensor:
        scores = super().dot_positions(queries)
        if self.position_order is not None:
            scores = tf.gather(scores, self.position_order, axis=3)
        return scores

    def sum_values(self, weights: tf.Tensor) -> tf.Tensor:
        stored_slots = self.values.shape[2]
        if stored_slots < weights.shape[3]:
            weights = weights[..., :stored_slots]
        total = super().sum_values(weights)
        # The weights of all slots add up to 1, so the offset comes back exactly once.
        return total if self.value_offset is None else total + self.value_offset


def relative_to_empty_memory(
    layer: Layer, keys: tf.Tensor, values: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Returns the keys and values to store, and the offset that was taken from the values.

    A text starts on a memory of zeros, and an empty cache is zeros too. Those agree if a zero input
    has a zero key and value, which is so unless --pre_lnorm first adds the norm's bias. In that
    case the zero input's key and value are subtracted from all others. The key needs no correction,
    as it changes all scores of a query alike.
    """
    if not layer.config.pre_lnorm:
        return keys, values, None
    zero_input = tf.zeros([1, layer.config.d_model], keys.dtype)
    # Slicing the queries' columns off the kernel would cost more than computing them.
    _, key_offset, value_offset = layer.project_to_heads(zero_input, layer.weights.qkv_kernel, 1)
    return keys - key_offset, values - value_offset, value_offset


class BandedLayer(Layer):
    """The layer for one token on a CPU.

    There, XLA multiplies a vector by a matrix faster as a batch of four smaller products, each
    with one band of the matrix's rows.
    """

    def dense(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        bands = math.gcd(4, kernel.shape[0])
        banded_kernel = tf.reshape(kernel, [bands, -1, kernel.shape[1]])
        return tf.reduce_sum(tf.matmul(tf.reshape(x, [bands, 1, -1]), banded_kernel), axis=0)


@xla_function
def _write_rows(buffers: list[tf.Variable], updates: list[tf.Tensor], rows: tf.Tensor) -> None:
    """Overwrites `rows` of each buffer. XLA does this in place, where TensorFlow would copy."""
    for buffer, update in zip(buffers, updates, strict=True):
        update = tf.reshape(update, [-1, buffer.shape[1]])
        buffer.assign(tf.tensor_scatter_nd_update(buffer, rows, update))


def _range(limit: int) -> tf.Tensor:
    return tf.range(limit, dtype=tf.int64)  # TensorFlow keeps int32 tensors on the host.

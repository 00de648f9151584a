"""The forward pass of inference, on keys, values and positions that are computed only once.

Each layer's keys and values lie in a ring of K = mem_len + tgt_len slots, token t in slot t mod K.
A segment overwrites the oldest slots in place, so nothing is ever shifted or copied. Attention does
not care in which order its keys come, as long as the positions and the mask come in the same one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..config.model_options import ContextConfig
from ..model import Attended, Layer, TransformerXL, is_visible, position_table
from ..nn.adaptive import PADDING
from ..nn.kernels import compiled
from ..nn.weights import LayerWeights


class Snapshot(NamedTuple):
    """What a cache remembers: each ring's last `mem_len` tokens as [N, B, M, H], oldest first."""

    rings: list[tf.Tensor]
    seen: int
    last_ids: tf.Tensor


class Ring(NamedTuple):
    """One layer's past in inference."""

    streams: int
    variables: list[tf.Variable]  # Keys and values, each [N·B·slots, H].
    positions: tf.Tensor
    written: tf.Tensor  # The rows that the segment takes.
    visible: tf.Tensor
    order: tf.Tensor | None

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        _store(self.variables, [keys, values], self.written)
        shape = [*keys.shape[:2], -1, keys.shape[3]]
        keys, values = (tf.reshape(variable, shape) for variable in self.variables)
        return Attended(keys, values, self.positions, self.visible, self.order)


class CachedModel:
    """Reads `streams` texts side by side, in segments of up to `context.tgt_len` tokens.

    A text starts on a memory of zeros, as in training, unless `hide_empty` masks those slots.
    If no text has more than `longest` tokens, padding included, only that many slots are stored.
    Such a cache has no snapshots.
    """

    def __init__(
        self,
        model: TransformerXL,
        streams: int,
        context: ContextConfig,
        *,
        hide_empty: bool = False,
        longest: int | None = None,
    ) -> None:
        self.model, self.streams, self.context = model, streams, context
        self.hide_empty, config = hide_empty, model.config
        self._slots = self._farthest = context.mem_len + context.tgt_len
        if context.clamp_len > 0:  # Greater distances share this one's row of the table.
            self._farthest = min(self._slots, context.clamp_len)
        self._stored = min(longest or self._slots, self._slots)
        # Matrices, because XLA copies whatever it has to reshape before it scatters.
        shape = (config.n_head * streams * self._stored, config.d_head)
        self._rings = [
            [tf.Variable(tf.zeros(shape, model.execution.dtype)) for _ in ("keys", "values")]
            for _ in range(config.n_layer)
        ]
        self._positions = tf.Variable(self._projected_positions())
        self._seen = tf.Variable(0, dtype=tf.int64)
        self._last_ids = tf.Variable(np.full((streams, config.ids_before), PADDING, np.int64))
        xla = model.execution.xla_inference
        self._layer = tf.function(self._cached_layer, jit_compile=xla, autograph=False)

    def refresh_positions(self) -> None:
        """Call this when the weights have changed."""
        self._positions.assign(self._projected_positions())

    def reset(self) -> None:
        """Forgets the texts."""
        self._seen.assign(0)
        self._last_ids.assign(np.full(self._last_ids.shape, PADDING))
        for ring in tf.nest.flatten(self._rings):
            ring.assign(tf.zeros(ring.shape, ring.dtype))

    def snapshot(self) -> Snapshot:
        seen = int(self._seen)
        slots = np.arange(seen - self.context.mem_len, seen) % self._slots
        rings = [tf.gather(self._slots_of(r), slots, axis=2) for r in tf.nest.flatten(self._rings)]
        return Snapshot(rings, seen, self._last_ids.read_value())

    def restore(self, snapshot: Snapshot) -> None:
        """Takes the state of a cache with the same `mem_len`, and with these streams or one."""
        self._seen.assign(snapshot.seen)
        self._last_ids.assign(np.broadcast_to(snapshot.last_ids, self._last_ids.shape))
        oldest = (snapshot.seen - self.context.mem_len) % self._slots
        for ring, kept in zip(tf.nest.flatten(self._rings), snapshot.rings, strict=True):
            kept = tf.pad(kept, [[0, 0], [0, 0], [0, self.context.tgt_len], [0, 0]])
            kept = tf.gather(kept, (np.arange(self._slots) - oldest) % self._slots, axis=2)
            kept = tf.tile(kept, [1, self.streams // kept.shape[1], 1, 1])
            ring.assign(tf.reshape(kept, ring.shape))

    def __call__(self, ids: tf.Tensor, layers: Sequence[LayerWeights] | None = None) -> tf.Tensor:
        """The next segment's ids [B, T], which may end in padding, to hidden states [B·T, D].

        Inside an XLA program, pass `layers` in from outside, where slicing them copies nothing.
        """
        begin = compiled(self._begin) if self.model.execution.xla_inference else self._begin
        hidden, positions, *geometry = begin(ids)
        layers = layers or self.model.working.layers()
        for w, ring, table in zip(layers, self._rings, tf.unstack(positions), strict=True):
            hidden = self._layer(w, hidden, Ring(self.streams, ring, table, *geometry))
        return hidden

    def _begin(self, ids: tf.Tensor) -> list[tf.Tensor | None]:
        """The embeddings, the positions, the segment's rows in a ring, the mask, and the order."""
        seen, slots, length = self._seen.read_value(), self._slots, ids.shape[1]
        count, before = tf.reduce_sum(tf.cast(ids[0] != PADDING, tf.int64)), None
        self._seen.assign_add(count)
        if kept := self.model.config.ids_before:
            before = self._last_ids.read_value()
            text = tf.concat([before, tf.cast(ids, tf.int64)], 1)
            self._last_ids.assign(tf.gather(text, count + _range(kept), axis=1))
        token = seen + _range(length)
        first_rows = _range(self.model.config.n_head * self.streams)[:, None] * self._stored
        written = first_rows + token % slots
        # A later token of this segment seems to lie beyond the memory, and so is hidden too.
        distance = (token[:, None] - _range(slots)) % slots
        visible = is_visible(distance, self.context, seen if self.hide_empty else None)
        # Column T - i + j, which the relative shift gives query i for slot j, needs that distance.
        needed = (seen + length - _range(slots + length)) % slots
        positions, order = self._positions.value(), tf.maximum(self._farthest - needed, 0)
        # Put in that order whichever is smaller: the positions, or the scores for them. On a
        # GPU, the positions of all layers take just one launch.
        if self.streams * length >= self.model.config.d_head or self.model.execution.xla:
            positions, order = tf.gather(positions, order, axis=2), None
        embedded = self.model.embedding(ids, before)
        return [embedded, positions, tf.reshape(written, [-1, 1]), visible, order]

    def _cached_layer(self, w: LayerWeights, hidden: tf.Tensor, ring: Ring) -> tf.Tensor:
        if hidden.shape[0] == 1 and self.model.execution.banded_decoding:
            w = _in_bands(w)
        return Layer(self.model.config, w)(hidden, ring)

    def _slots_of(self, ring: tf.Variable) -> tf.Tensor:
        return tf.reshape(ring, [self.model.config.n_head, self.streams, self._stored, -1])

    def _projected_positions(self) -> tf.Tensor:
        table = position_table(self._farthest, self.model.config.d_model, -1)
        table = tf.cast(table, self.model.execution.dtype)
        layers = self.model.working.layers()
        return tf.stack([Layer(self.model.config, w).positions(table) for w in layers])


@compiled
def _store(ring: list[tf.Variable], new: list[tf.Tensor], rows: tf.Tensor) -> None:
    """Under XLA this writes in place."""
    for variable, part in zip(ring, new, strict=True):
        part = tf.reshape(part, [-1, variable.shape[1]])
        variable.assign(tf.tensor_scatter_nd_update(variable, rows, part))


def _in_bands(w: LayerWeights) -> LayerWeights:
    def bands(matrix: tf.Tensor) -> tf.Tensor:
        return tf.reshape(matrix, [math.gcd(4, matrix.shape[0]), -1, matrix.shape[1]])

    names = ("qkv", "output", "expand", "contract")
    return w._replace(**{name: bands(getattr(w, name)) for name in names})


def _range(limit: int) -> tf.Tensor:
    return tf.range(limit, dtype=tf.int64)

"""Transformer-XL (Dai et al. 2019), from ids to loss.

Shapes are written with B streams of text, T tokens in a segment, M in the memory, K = M + T keys,
D = d_model, and N heads of width H. Hidden states are kept as matrices, [B·T, D].

Training, evaluation, generation and export all run `decoder_layer`, with `position_table` and
`is_visible`. They differ only in where the keys and values come from.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .config.model import ContextConfig, DropoutConfig, ModelConfig
from .nn import kernels
from .nn.adaptive import AdaptiveEmbedding, AdaptiveSoftmax
from .nn.autodiff import differentiable
from .nn.kernels import Dropout
from .nn.weights import LayerWeights, Source, Weights
from .runtime import Execution


class TransformerXL:
    """`weights` are what checkpoints hold. `working` are the same in the type that is multiplied.

    The two differ only when a model is trained in 16 bits.
    """

    def __init__(self, config: ModelConfig, source: Source, execution: Execution) -> None:
        self.config, self.execution = config, execution
        self.weights = Weights(config, source, execution.dtype if execution.frozen else "float32")
        self.working = self.weights.as_type(execution.dtype)
        self.embedding = AdaptiveEmbedding(self.working)
        self.softmax = AdaptiveSoftmax(self.working, execution)


class Forward:
    """The model as training runs it: on one segment, after each layer's memory [B, M, D]."""

    def __init__(
        self,
        model: TransformerXL,
        context: ContextConfig,
        rates: DropoutConfig,
        *,
        recompute: bool = False,
    ) -> None:
        self.model, self.context, self.rates = model, context, rates
        # A seed for each mask: a row for each layer, and one for what lies outside them.
        self.seeds_shape = (model.config.n_layer + 1, len(NO_DROPOUT))
        # All layers call one function, so it is traced and compiled once.
        xla = model.execution.xla
        self._embed = differentiable(self.embed, xla=xla)
        self._layer = differentiable(self.layer, xla=xla, recompute=recompute)

    def __call__(
        self, ids: tf.Tensor, labels: tf.Tensor, memory: Sequence[tf.Tensor], seeds: tf.Tensor
    ) -> tf.Tensor:
        """Each label's loss, [B, T]."""
        model = self.model
        vectors, projections = model.embedding.look_up(ids), model.embedding.projections()
        *_, output = self.states(vectors, projections, model.working.layers(), memory, seeds)
        return model.softmax.losses(output, labels)

    def states(
        self,
        vectors: Sequence[tf.Tensor],
        projections: Sequence[tf.Tensor],
        layers: Sequence[LayerWeights],
        memory: Sequence[tf.Tensor],
        seeds: tf.Tensor,
    ) -> list[tf.Tensor]:
        """Each layer's input, and then the output that the softmax reads."""
        context, config = self.context, self.model.config
        # Rows of 64 bytes can be taken apart without a copy.
        wide = tf.concat([seeds, seeds], 1)
        *by_layer, outer = (tf.bitcast(wide[i], tf.uint32) for i in range(seeds.shape[0]))
        hidden = self._embed((vectors, projections), outer)
        table = position_table(context.mem_len + context.tgt_len, config.d_model, context.clamp_len)
        table = kernels.dropout(tf.cast(table, hidden.dtype), Dropout(self.rates.dropout, outer, 1))
        inputs = []
        for w, past, own in zip(layers, memory, by_layer, strict=True):
            inputs.append(hidden)
            hidden = self._layer((w, hidden), past, table, own)
        return [*inputs, kernels.dropout(hidden, self._dropout(outer, 2, self.rates.dropfinal))]

    def embed(self, looked_up: tuple[Sequence[tf.Tensor], ...], seeds: tf.Tensor) -> tf.Tensor:
        embedded = self.model.embedding.project(*looked_up)
        return kernels.dropout(embedded, self._dropout(seeds, 0, self.rates.dropin))

    def layer(
        self,
        learnt: tuple[LayerWeights, tf.Tensor],
        memory: tf.Tensor,
        table: tf.Tensor,
        seeds: tf.Tensor,
    ) -> tf.Tensor:
        (w, hidden), (streams, mem_len, width), rates = learnt, memory.shape, self.rates
        heads = w.content_bias.shape
        query, *both = by_head(dense(hidden, w.qkv), streams, heads)
        if mem_len:  # The memory needs no queries, and gets no gradient.
            to_both = tf.slice(w.qkv, [0, heads.num_elements()], [-1, -1])
            past = dense(tf.reshape(memory, [-1, width]), to_both)
            both = [
                tf.concat(pair, 2) for pair in zip(by_head(past, streams, heads), both, strict=True)
            ]
        visible = is_visible(distances(mem_len, self.context.tgt_len), self.context)
        keys, values = both
        attended = Attended(keys, values, project_positions(w, table), visible)
        drop = LayerDropout(
            Dropout(rates.dropatt, seeds, 0), *(self._dropout(seeds, i) for i in (1, 2, 3))
        )
        return decoder_layer(w, hidden, query, attended, self.model.config.layer_norm_epsilon, drop)

    def _dropout(self, seeds: tf.Tensor, number: int, rate: float | None = None) -> Dropout:
        return Dropout(self.rates.dropout if rate is None else rate, seeds, number)


# Positions. The model knows only how far a key lies before its query.


def position_table(farthest: int, d_model: int, clamp_len: int) -> np.ndarray:
    """[W, D]: sines and cosines of the distances from `farthest` down to 0.

    A few rows more, which are always masked, make W a multiple of 8 for tensor cores.
    """
    distance = farthest - np.arange((farthest + 8) // 8 * 8)
    if clamp_len > 0:
        distance = np.minimum(distance, clamp_len)
    angles = np.outer(distance, 10000.0 ** (-np.arange(0, d_model, 2) / d_model))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def project_positions(w: LayerWeights, table: tf.Tensor) -> tf.Tensor:
    """[W, D] to [N, W, H]"""
    projected = tf.reshape(dense(table, w.position), [-1, *w.content_bias.shape])
    return tf.transpose(projected, [1, 0, 2])


def relative_shift(by_distance: tf.Tensor, keys: int) -> tf.Tensor:
    """Scores [..., T, W] for the rows of `position_table(K)` to scores [..., T, K] for the keys.

    Query i finds key j in column T - i + j. Read back in rows that are one element shorter than
    they were written, each row moves one place further right, which lines those columns up.
    """
    *outer, length, _ = by_distance.shape
    flat = tf.reshape(by_distance, [*outer, -1])[..., length:]
    return tf.reshape(flat, [*outer, length, -1])[..., :keys]


# The mask.


def distances(mem_len: int, length: int) -> tf.Tensor:
    """[T, K]: how far each key lies before each query, with the memory's keys first."""
    return tf.constant(mem_len + np.arange(length)[:, None] - np.arange(mem_len + length))


def is_visible(
    distance: tf.Tensor, context: ContextConfig, seen: tf.Tensor | None = None
) -> tf.Tensor:
    """[T, K]. Given `seen`, the tokens before this segment, the memory's zeros are hidden too."""
    query = np.arange(distance.shape[0])[:, None]
    reach = context.mem_len + (0 if context.same_length else query)
    if seen is not None:
        reach = tf.minimum(seen + query, reach)
    return (distance >= 0) & (distance <= reach)


# The layer.


class Attended(NamedTuple):
    """What a layer attends to. Training computes it from the memory; inference has it cached.

    Keys and values that are known to be zeros may be left off the end.
    """

    keys: tf.Tensor  # [N, B, K, H]
    values: tf.Tensor  # [N, B, K, H]
    positions: tf.Tensor  # [N, W, H]
    visible: tf.Tensor  # [T, K]
    order: tf.Tensor | None = None  # [W]; if given, `positions` is read as `positions[:, order]`


class LayerDropout(NamedTuple):
    attention: Dropout = Dropout()
    attention_output: Dropout = Dropout()
    inner: Dropout = Dropout()
    feed_forward_output: Dropout = Dropout()


NO_DROPOUT = LayerDropout()


def decoder_layer(
    w: LayerWeights,
    hidden: tf.Tensor,
    query: tf.Tensor,
    attended: Attended,
    epsilon: float,
    drop: LayerDropout = NO_DROPOUT,
) -> tf.Tensor:
    x = dense(relative_attention(w, query, attended, drop.attention), w.output)
    hidden = kernels.add_and_norm(
        hidden, x, w.attention_gamma, w.attention_beta, drop=drop.attention_output, epsilon=epsilon
    )
    x = kernels.activate(dense(hidden, w.expand), w.expand_bias, drop=drop.inner)
    x = dense(x, w.contract) + w.contract_bias
    return kernels.add_and_norm(
        hidden, x, w.output_gamma, w.output_beta, drop=drop.feed_forward_output, epsilon=epsilon
    )


def relative_attention(
    w: LayerWeights, query: tf.Tensor, attended: Attended, drop: Dropout
) -> tf.Tensor:
    """A key's score is the sum of one for its content and one for its distance."""
    heads, _, _, width = query.shape
    to_content, to_position = (
        (query + bias[:, None, None]) * width**-0.5 for bias in (w.content_bias, w.position_bias)
    )
    content = tf.matmul(to_content, attended.keys, transpose_b=True)  # [N, B, T, K]
    if left_off := attended.visible.shape[1] - content.shape[3]:
        content = tf.pad(content, [[0, 0], [0, 0], [0, 0], [0, left_off]])
    to_position = tf.reshape(to_position, [heads, -1, width])  # All streams share the positions.
    position = tf.matmul(to_position, attended.positions, transpose_b=True)
    if attended.order is not None:
        position = tf.gather(position, attended.order, axis=2)
    position = tf.reshape(position, [*content.shape[:3], -1])  # [N, B, T, W]
    weights = kernels.attend(content, position, visible=attended.visible, shift=relative_shift)
    if left_off:
        weights = weights[..., :-left_off]
    mixed = tf.matmul(kernels.dropout(weights, drop), attended.values)  # [N, B, T, H]
    mixed = tf.transpose(tf.reshape(mixed, [heads, -1, width]), [1, 0, 2])
    return tf.reshape(mixed, [-1, heads * width])


def by_head(projected: tf.Tensor, streams: int, heads: tf.TensorShape) -> list[tf.Tensor]:
    """Queries, keys and values [B·T, 3·N·H], or only the last two, to one [N, B, T, H] each."""
    split = tf.reshape(projected, [streams, projected.shape[0] // streams, -1, *heads])
    return list(tf.unstack(tf.transpose(split, [2, 3, 0, 1, 4])))


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`kernel` is a matrix or, for a single row of `x`, a stack of its bands of rows."""
    if kernel.shape.rank == 2:
        return tf.matmul(x, kernel)
    return tf.reduce_sum(tf.matmul(tf.reshape(x, [kernel.shape[0], 1, -1]), kernel), 0)


# The memory.


def shift_memory(memory: tf.Tensor, inputs: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """A layer's memory [B, M, D] after the first `length` of each stream's `inputs`, [B·T, D]."""
    streams, mem_len, width = memory.shape
    both = tf.concat([memory, tf.reshape(inputs, [streams, -1, width])], axis=1)
    return tf.gather(both, length + np.arange(mem_len), axis=1)

"""Transformer-XL (Dai et al. 2019), from ids to loss.

Shapes are written with B streams of text, T tokens in a segment, M in the memory, K = M + T keys,
D = d_model, and N heads of width H. Hidden states are kept as matrices, [B·T, D].

Training, inference and export all run `Layer`. They differ only in the `Past` that they give it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from .config.model_options import ContextConfig, DropoutConfig, ModelConfig
from .nn import kernels
from .nn.adaptive import PADDING, AdaptiveEmbedding, AdaptiveSoftmax
from .nn.autodiff import differentiable
from .nn.execution import Execution
from .nn.kernels import Dropout
from .nn.ngrams import Ngrams, Rows
from .nn.weights import LayerWeights, Source, Weights

# What training remembers of its texts. Each tensor is [B, tokens, ...], with the oldest first.
State = dict[str, tf.Tensor]
LAST_IDS = "last_ids"  # Less PADDING, so that an empty state is all zeros.


class TransformerXL:
    """`weights` are what checkpoints hold. `working` are those in the type that is multiplied."""

    def __init__(self, config: ModelConfig, source: Source, execution: Execution) -> None:
        self.config, self.execution = config, execution
        self.weights = Weights(config, source, execution.dtype if execution.frozen else "float32")
        self.working = self.weights.as_type(execution.dtype)
        self.words = AdaptiveEmbedding(self.working)
        self.ngrams = Ngrams(self.working) if config.ngram_rows else None
        self.softmax = AdaptiveSoftmax(self.working, execution)

    def embedding(self, ids: tf.Tensor, before: tf.Tensor | None = None) -> tf.Tensor:
        """[B, T] to [B·T, D], in inference. `before` has the last `config.ids_before` ids."""
        embedded = self.words(ids)
        if self.ngrams:
            embedded = self.ngrams.add(embedded, self.ngrams.look_up(ids, before)[1], Dropout())
        return embedded


class Segment(NamedTuple):
    ids: tf.Tensor  # [B, T]
    labels: tf.Tensor  # [B, T]
    seeds: tf.Tensor  # Of the dropout masks: a row for each layer, and one for the rest.
    routes: Sequence[tf.Tensor]  # The labels, sorted into the softmax's clusters.


class Gradients(NamedTuple):
    words: Sequence[Sequence[tf.Tensor]]  # Of the vectors that were looked up, and the projections.
    ngrams: Rows | None
    layers: Sequence[LayerWeights]


class Forward:
    """The model as training runs it: on one segment, after the texts' state."""

    def __init__(
        self,
        model: TransformerXL,
        context: ContextConfig,
        rates: DropoutConfig,
        *,
        recompute: bool = False,
    ) -> None:
        self.model, self.context, self.rates = model, context, rates
        self.seeds_shape = (model.config.n_layer + 1, len(LayerDropout._fields))
        self._memories = [f"memory/layer_{i}" for i in range(model.config.n_layer)]
        # All layers call one function, so it is traced and compiled once.
        self._embed = differentiable(self.embed, xla=model.execution.xla)
        self._layer = differentiable(self.layer, xla=model.execution.xla, recompute=recompute)

    def empty_state(self, streams: int) -> State:
        config, dtype = self.model.config, self.model.execution.dtype
        shape = (streams, self.context.mem_len, config.d_model)
        state = {name: tf.zeros(shape, dtype) for name in self._memories}
        return state | (
            {LAST_IDS: tf.zeros((streams, config.ids_before))} if config.ngram_rows else {}
        )

    def __call__(
        self, segment: Segment, state: State, weight: tf.Tensor, gradients: Weights
    ) -> tuple[tf.Tensor, tf.Tensor, State, Gradients]:
        """Each label's loss, the last hidden states, what to add to `state`, and the gradients of
        `weight` times the losses' sum. The softmax adds its own straight to `gradients`."""
        model, context = self.model, self.context
        wide = tf.concat([segment.seeds] * 2, 1)  # Rows of 64 bytes come apart without a copy.
        *by_layer, outer = (tf.bitcast(wide[i], tf.uint32) for i in range(wide.shape[0]))
        table = position_table(
            context.mem_len + context.tgt_len, model.config.d_model, context.clamp_len
        )
        table = kernels.dropout(tf.cast(table, model.execution.dtype), self._dropout(outer, 1))
        words = model.words.look_up(segment.ids), model.words.projections()
        layers, added, ngrams = model.working.layers(), {}, []
        if model.ngrams:
            numbers, *ngrams = model.ngrams.look_up(segment.ids, state[LAST_IDS] + PADDING)
            added[LAST_IDS] = tf.cast(segment.ids - PADDING, tf.float32)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([words, ngrams, layers])
            hidden = self._embed((words, ngrams), outer)
            for name, w, seeds in zip(self._memories, layers, by_layer, strict=True):
                added[name] = hidden
                hidden = self._layer((w, hidden), state[name], table, seeds)
            hidden = kernels.dropout(hidden, self._dropout(outer, 2, self.rates.dropfinal))
        losses, d_hidden = model.softmax.backward(hidden, segment.routes, weight, gradients)
        d_words, d_ngrams, d_layers = tape.gradient(hidden, [words, ngrams, layers], d_hidden)
        rows = Rows(numbers, *d_ngrams) if ngrams else None
        return losses, hidden, added, Gradients(d_words, rows, d_layers)

    def embed(self, looked_up: tuple[Any, Sequence[tf.Tensor]], seeds: tf.Tensor) -> tf.Tensor:
        (words, ngrams), model = looked_up, self.model
        embedded = model.words.project(*words)
        if model.ngrams:
            drop = self._dropout(seeds, 3, self.rates.ngram_dropout)
            embedded = model.ngrams.add(embedded, ngrams[0], drop)
        return kernels.dropout(embedded, self._dropout(seeds, 0, self.rates.dropin))

    def layer(
        self, learnt: tuple[Any, tf.Tensor], memory: tf.Tensor, table: tf.Tensor, seeds: tf.Tensor
    ) -> tf.Tensor:
        (w, hidden), rates = learnt, (self.rates.dropatt, None, None, None)
        drop = LayerDropout(*(self._dropout(seeds, i, rate) for i, rate in enumerate(rates)))
        visible = is_visible(distances(self.context.mem_len, self.context.tgt_len), self.context)
        return Layer(self.model.config, w, drop)(hidden, Memory(memory, table, visible))

    def _dropout(self, seeds: tf.Tensor, number: int, rate: float | None = None) -> Dropout:
        return Dropout(self.rates.dropout if rate is None else rate, seeds, number)


# The layer.


class Attended(NamedTuple):
    """What a layer attends to. Keys and values that are zeros may be left off the end."""

    keys: tf.Tensor  # [N, B, K, H]
    values: tf.Tensor  # [N, B, K, H]
    positions: tf.Tensor  # [N, W, H]
    visible: tf.Tensor  # [T, K]
    order: tf.Tensor | None = None  # [W]; if given, `positions` is read as `positions[:, order]`


class Past(Protocol):
    """What one layer has read before this segment. An empty past has keys and values of zeros."""

    @property
    def streams(self) -> int: ...

    def extend(self, layer: "Layer", keys: tf.Tensor, values: tf.Tensor) -> Attended:
        """Adds the segment's keys and values, each [N, B, T, H]."""


class LayerDropout(NamedTuple):
    attention: Dropout = Dropout()
    attention_output: Dropout = Dropout()
    inner: Dropout = Dropout()
    feed_forward_output: Dropout = Dropout()


class Layer(NamedTuple):
    config: ModelConfig
    w: LayerWeights
    drop: LayerDropout = LayerDropout()

    def __call__(self, hidden: tf.Tensor, past: Past) -> tf.Tensor:
        w, drop = self.w, self.drop
        query, keys, values = self.project(hidden, past.streams, w.qkv)
        x = dense(self.attend(query, past.extend(self, keys, values)), w.output)
        hidden = self._add(hidden, x, w.attention_gamma, w.attention_beta, drop.attention_output)

        x = self._before(hidden, w.output_gamma, w.output_beta)
        activate = kernels.ACTIVATIONS[self.config.activation]
        x = activate(dense(x, w.expand), w.expand_bias, drop=drop.inner)
        x = dense(x, w.contract) + w.contract_bias
        return self._add(hidden, x, w.output_gamma, w.output_beta, drop.feed_forward_output)

    def project(self, inputs: tf.Tensor, streams: int, kernel: tf.Tensor) -> list[tf.Tensor]:
        """[B·T, D] to queries, keys and values, or to the last two: each is [N, B, T, H].

        The norm's beta waits for `attend`, so that a memory of zeros has keys and values of zeros.
        """
        x = self._before(inputs, self.w.attention_gamma, tf.zeros(()))
        return self._by_head(dense(x, kernel), streams)

    def positions(self, table: tf.Tensor) -> tf.Tensor:
        """`position_table` [W, D] to [N, W, H]"""
        projected = tf.reshape(dense(table, self.w.position), [-1, *self.w.content_bias.shape])
        return tf.transpose(projected, [1, 0, 2])

    def attend(self, query: tf.Tensor, attended: Attended) -> tf.Tensor:
        """A key's score is the sum of one for its content and one for its distance."""
        w, (heads, _, _, width) = self.w, query.shape
        if self.config.pre_lnorm:  # Beta's part in the keys would raise all scores alike.
            beta = tf.cast(w.attention_beta[None], query.dtype)
            in_query, _, in_values = self._by_head(dense(beta, w.qkv), 1)
            query += in_query
        to_content, to_position = (
            (query + u[:, None, None]) * width**-0.5 for u in (w.content_bias, w.position_bias)
        )
        content = tf.matmul(to_content, attended.keys, transpose_b=True)  # [N, B, T, K]
        if left_off := attended.visible.shape[1] - content.shape[3]:
            content = tf.pad(content, [[0, 0], [0, 0], [0, 0], [0, left_off]])
        to_position = tf.reshape(to_position, [heads, -1, width])  # Streams share the positions.
        position = tf.matmul(to_position, attended.positions, transpose_b=True)
        if attended.order is not None:
            position = tf.gather(position, attended.order, axis=2)
        position = tf.reshape(position, [*content.shape[:3], -1])  # [N, B, T, W]
        weights = kernels.attend(content, position, visible=attended.visible, shift=relative_shift)
        weights = kernels.dropout(weights, self.drop.attention)
        mixed = tf.matmul(weights[..., :-left_off] if left_off else weights, attended.values)
        if self.config.pre_lnorm:
            mixed += in_values * tf.reduce_sum(weights, -1, keepdims=True)
        mixed = tf.transpose(tf.reshape(mixed, [heads, -1, width]), [1, 0, 2])
        return tf.reshape(mixed, [-1, heads * width])

    def _before(self, x: tf.Tensor, *norm: tf.Tensor) -> tf.Tensor:
        """What a sublayer reads."""
        epsilon = self.config.layer_norm_epsilon
        return kernels.norm(x, *norm, epsilon=epsilon) if self.config.pre_lnorm else x

    def _add(
        self, hidden: tf.Tensor, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, drop: Dropout
    ) -> tf.Tensor:
        """Adds what a sublayer has computed."""
        if self.config.pre_lnorm:
            return hidden + kernels.dropout(x, drop)
        epsilon = self.config.layer_norm_epsilon
        return kernels.add_and_norm(hidden, x, gamma, beta, drop=drop, epsilon=epsilon)

    def _by_head(self, x: tf.Tensor, streams: int) -> list[tf.Tensor]:
        x = tf.reshape(x, [streams, x.shape[0] // streams, -1, *self.w.content_bias.shape])
        return list(tf.unstack(tf.transpose(x, [2, 3, 0, 1, 4])))


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`kernel` is a matrix or, for a single row of `x`, a stack of its bands of rows."""
    if kernel.shape.rank == 2:
        return tf.matmul(x, kernel)
    return tf.reduce_sum(tf.matmul(tf.reshape(x, [kernel.shape[0], 1, -1]), kernel), 0)


class Memory(NamedTuple):
    """Training's past. The weights move, so it holds the layer's inputs and projects them anew."""

    inputs: tf.Tensor  # [B, M, D]
    table: tf.Tensor
    visible: tf.Tensor

    @property
    def streams(self) -> int:
        return int(self.inputs.shape[0])

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        _, mem_len, width = self.inputs.shape
        if mem_len:  # The memory needs no queries, and gets no gradient.
            kernel = tf.slice(layer.w.qkv, [0, layer.w.qkv.shape[1] // 3], [-1, -1])
            old = layer.project(tf.reshape(self.inputs, [-1, width]), self.streams, kernel)
            keys, values = tf.concat([old[0], keys], 2), tf.concat([old[1], values], 2)
        return Attended(keys, values, layer.positions(self.table), self.visible)


# Positions and the mask. The model knows only how far a key lies before its query.


def position_table(farthest: int, d_model: int, clamp_len: int) -> np.ndarray:
    """[W, D]: sines and cosines of the distances from `farthest` down to 0.

    A few rows more, which are always masked, make W a multiple of 8 for tensor cores.
    """
    distance = farthest - np.arange((farthest + 8) // 8 * 8)
    if clamp_len > 0:
        distance = np.minimum(distance, clamp_len)
    angles = np.outer(distance, 10000.0 ** (-np.arange(0, d_model, 2) / d_model))
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def relative_shift(by_distance: tf.Tensor, keys: int) -> tf.Tensor:
    """Scores [..., T, W] for the rows of `position_table(K)` to scores [..., T, K] for the keys.

    Query i finds key j in column T - i + j. Read back in rows that are one element shorter than
    they were written, each row moves one place further right, which lines those columns up.
    """
    *outer, length, _ = by_distance.shape
    flat = tf.reshape(by_distance, [*outer, -1])[..., length:]
    return tf.reshape(flat, [*outer, length, -1])[..., :keys]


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

"""Transformer-XL (Dai et al. 2019, arXiv 1901.02860), in the order of the paper.

    1. The embedding                 `Embedding`
    2. Relative attention            `positional_encoding`, `relative_shift`, `relative_attention`
    3. The feed-forward block        `Layer.feed_forward`
    4. The layer                     `Layer`
    5. The memory                    `SegmentMemory`, `update_memory`
    6. The whole model and its loss  `TransformerXL`, `SegmentForward`

Section 3.3 of the paper ends with the whole computation. It numbers no equations, so the comments
here use these numbers for its lines. For layer n, with h the segment and m the memory:

    (1)  h̃ = [stop_gradient(m), h]
    (2)  q, k, v = h W_q, h̃ W_k,E, h̃ W_v
    (3)  A_ij = q_i·k_j + q_i·(R_i-j W_k,R) + u·k_j + v·(R_i-j W_k,R)
                  (a)            (b)           (c)          (d)
    (4)  a = masked_softmax(A / √H) v
    (5)  o = LayerNorm(Linear(a) + h)
    (6)  h = FeedForward(o)

Shapes use these letters:

    B  batch size            T  tokens in a segment (tgt_len)     D  d_model
    N  attention heads       M  tokens in the memory (mem_len)    H  d_head
    V  vocabulary size       K  keys that a layer attends to      R  rows of the positional encoding

Hidden states are matrices, [B·T, D], because a matrix product is the fastest that way.

Training, inference and the SavedModel all run `Layer`. They differ only in its `Memory`. The ONNX
export states the model a second time, in convert/onnx_graphs.py, so a change to the maths here must
be made there too. The tests compare both with tests/helpers/numpy_model.py.

Stored models run on this code too, so a change to the maths would silently change their results.
To keep them working, make the change a setting: `ModelConfig` lists the steps.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from .config.model_options import ContextConfig, ModelConfig
from .nn import fused_ops
from .nn.adaptive_embedding import AdaptiveEmbedding, TokenVectors
from .nn.adaptive_softmax import AdaptiveSoftmax
from .nn.dropout import Dropout, EmbeddingDropout, LayerDropout, ModelDropout
from .nn.execution import Execution
from .nn.fused_ops import apply_dropout
from .nn.initialization import WeightSource
from .nn.match_model import Matches, MatchModel
from .nn.ngram_embedding import NgramEmbedding
from .nn.output_layer import OutputLayer
from .nn.softmax_blocks import SoftmaxBlocks
from .nn.weights import LayerWeights, Weights

# 1. The embedding


class EmbeddingInputs(NamedTuple):
    """What the embedding has looked up for one segment. Training takes gradients for these.

    A part that the model lacks is an empty tuple, because a gradient tape cannot watch None.
    """

    tokens: TokenVectors
    ngram_rows: tf.Tensor | tuple[()]  # [B·T, ngram_order - 1, D]
    match_inputs: tuple[tf.Tensor, ...]  # The matches' features [B·T, F], and their kernel [F, D].


class Embedding:
    """Turns token ids into the first layer's input. No position is added: see section 2."""

    def __init__(self, weights: Weights, match_model: MatchModel | None) -> None:
        self.tokens = AdaptiveEmbedding(weights)
        # The paper has neither of these two. With them, a small model learns much sooner.
        self.ngrams = NgramEmbedding(weights) if weights.config.ngram_rows else None
        self._match_model = match_model

    def __call__(self, ids: tf.Tensor, recent_ids: tf.Tensor) -> tuple[tf.Tensor, Matches | None]:
        """Embeds ids [B, T] in inference. Also returns their matches, for the output layer."""
        matches = self._match_model.find(ids, recent_ids) if self._match_model else None
        return self.combine(self.look_up(ids, recent_ids, matches), EmbeddingDropout()), matches

    def look_up(
        self, ids: tf.Tensor, recent_ids: tf.Tensor, matches: Matches | None
    ) -> EmbeddingInputs:
        """Reads the vectors for ids [B, T], which follow `recent_ids` [B, config.ids_before]."""
        ngram_rows = self.ngrams.look_up(ids, recent_ids) if self.ngrams else ()
        match_inputs: tuple[tf.Tensor, ...] = ()
        if self._match_model and matches:
            match_inputs = (
                self._match_model.features(matches),
                self._match_model.input_kernel.value(),
            )
        return EmbeddingInputs(self.tokens.look_up(ids), ngram_rows, match_inputs)

    def combine(self, inputs: EmbeddingInputs, dropout: EmbeddingDropout) -> tf.Tensor:
        """Returns the embeddings, [B·T, D]."""
        embedded = self.tokens.project(inputs.tokens)
        if self.ngrams:
            from_ngrams = self.ngrams.combine(inputs.ngram_rows, dropout.ngram_rows)
            embedded += tf.cast(from_ngrams, embedded.dtype)
        if inputs.match_inputs:
            embedded += tf.cast(tf.matmul(*inputs.match_inputs), embedded.dtype)
        return apply_dropout(embedded, dropout.output)


# 2. Relative attention. The model knows only how far a key lies before its query.


def positional_encoding(max_distance: int, d_model: int, clamp_len: int) -> np.ndarray:
    """Returns the paper's R, [R, D]: sines and cosines of each distance, the greatest first.

    Row r is for the distance `max_distance - r`. A few negative distances at the end, which the
    mask always hides, make the number of rows a multiple of 8 for tensor cores.
    """
    rows = (max_distance + 8) // 8 * 8
    distances = max_distance - np.arange(rows)
    if clamp_len > 0:
        distances = np.minimum(distances, clamp_len)
    frequencies = 10000.0 ** (-np.arange(0, d_model, 2) / d_model)
    angles = np.outer(distances, frequencies)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def key_distances(mem_len: int, tgt_len: int) -> tf.Tensor:
    """Returns [T, K]: how far each key lies before each query. The memory's keys come first."""
    query_positions = mem_len + np.arange(tgt_len)
    key_positions = np.arange(mem_len + tgt_len)
    return tf.constant(query_positions[:, None] - key_positions)


def attention_mask(
    distances: tf.Tensor, context: ContextConfig, tokens_read: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns [T, K]: whether each query may see each key, given the keys' `distances`.

    A text starts on a memory of zeros, which is attended to like any other. To hide those zeros,
    pass the number of tokens before this segment as `tokens_read`.
    """
    query_index = np.arange(distances.shape[0])[:, None]
    # With same_length, every query sees equally far back. Otherwise each sees the whole memory.
    farthest = context.mem_len if context.same_length else context.mem_len + query_index
    if tokens_read is not None:
        farthest = tf.minimum(tokens_read + query_index, farthest)
    return (distances >= 0) & (distances <= farthest)


def relative_shift(by_distance: tf.Tensor, keys: int) -> tf.Tensor:
    """Turns scores for each distance, [..., T, R], into scores for each key, [..., T, K].

    This is the paper's appendix B. Each query needs a different window of its row, one column to
    the left of the query before it. With M = 1 and T = 2, and each score shown as its distance:

        by distance:  query 0:  3  2 [1  0  -1]       by key:  query 0:  1  0  -1
                      query 1:  3 [2  1  0] -1                 query 1:  2  1   0

    Reading the same numbers back in rows that are one element shorter lines all the windows up,
    without a gather.
    """
    *batch_shape, tgt_len, _ = by_distance.shape
    flat = tf.reshape(by_distance, [*batch_shape, -1])
    shorter_rows = tf.reshape(flat[..., tgt_len:], [*batch_shape, tgt_len, -1])
    return shorter_rows[..., :keys]


@dataclasses.dataclass
class Attended:
    """What a layer attends to, and the three matrix products with it.

    The KV cache of inference overrides these products with faster ones.
    """

    keys: tf.Tensor  # [N, B, K, H]
    values: tf.Tensor  # [N, B, K, H]
    positions: tf.Tensor  # [N, R, H]: the positional encoding times W_k,R
    visible: tf.Tensor  # [T, K]

    def dot_keys(self, queries: tf.Tensor) -> tf.Tensor:
        """[N, B, T, H] to [N, B, T, K]"""
        return tf.matmul(queries, self.keys, transpose_b=True)

    def dot_positions(self, queries: tf.Tensor) -> tf.Tensor:
        """[N, B, T, H] to [N, B, T, R]. All sequences of the batch share the positions."""
        n_head, batch_size, tgt_len, d_head = queries.shape
        all_queries = tf.reshape(queries, [n_head, batch_size * tgt_len, d_head])
        scores = tf.matmul(all_queries, self.positions, transpose_b=True)
        return tf.reshape(scores, [n_head, batch_size, tgt_len, -1])

    def sum_values(self, weights: tf.Tensor) -> tf.Tensor:
        """[N, B, T, K] to [N, B, T, H]"""
        return tf.matmul(weights, self.values)


def relative_attention(
    queries: tf.Tensor,
    attended: Attended,
    u: tf.Tensor,
    v: tf.Tensor,
    scale: float,
    dropout: Dropout,
) -> tf.Tensor:
    """Computes lines (3) and (4). Queries and result are [N, B, T, H]; u and v are [N, H].

    `scale` is the 1/√H of line (4). It is applied to the queries, which are fewer than the scores.
    """
    # Terms (a) and (c): (q + u)·k says how well each key's content suits the query.
    content_queries = (queries + u[:, None, None]) * scale
    content_scores = attended.dot_keys(content_queries)

    # Terms (b) and (d): (q + v)·r says how well each distance suits the query.
    position_queries = (queries + v[:, None, None]) * scale
    position_scores = attended.dot_positions(position_queries)

    # One kernel computes softmax(content_scores + relative_shift(position_scores)), masked.
    weights = fused_ops.attention_softmax(
        content_scores, position_scores, shift=relative_shift, visible=attended.visible
    )
    return attended.sum_values(apply_dropout(weights, dropout))


# 3 and 4. The feed-forward block, and the layer


class Memory(Protocol):
    """What one layer has read before this segment. Section 5 has the memory of training."""

    @property
    def batch_size(self) -> int: ...

    def extend(self, layer: "Layer", keys: tf.Tensor, values: tf.Tensor) -> Attended:
        """Returns what to attend to: the memory, and the segment's keys and values [N, B, T, H]."""


@dataclasses.dataclass
class Layer:
    """One layer: attention, then the feed-forward block, each with a residual connection.

    The paper normalizes each residual sum. With --pre_lnorm, each block's input is normalized
    instead.
    """

    config: ModelConfig
    weights: LayerWeights
    dropout: LayerDropout = dataclasses.field(default_factory=LayerDropout)

    def __call__(self, hidden: tf.Tensor, memory: Memory) -> tf.Tensor:
        """[B·T, D] to [B·T, D]"""
        return self.feed_forward(self.attention(hidden, memory))

    def attention(self, hidden: tf.Tensor, memory: Memory) -> tf.Tensor:
        """Computes lines (1) to (5)."""
        w = self.weights
        # (1) and (2): the queries come from the segment; the keys and values also from the memory.
        queries, keys, values = self.project_to_heads(hidden, w.qkv_kernel, memory.batch_size)
        attended = memory.extend(self, keys, values)

        # (3) and (4)
        by_head = relative_attention(
            queries,
            attended,
            w.content_bias,
            w.position_bias,
            self.config.attention_scale,
            self.dropout.attention_weights,
        )

        # (5): join the heads, [N, B, T, H] to [B·T, N·H], and project them back to D.
        by_head = tf.reshape(by_head, [self.config.n_head, -1, self.config.d_head])
        joined = tf.reshape(tf.transpose(by_head, [1, 0, 2]), [hidden.shape[0], -1])
        output = self.dense(joined, w.output_kernel)
        return self._add_residual(
            hidden, output, w.attention_gamma, w.attention_beta, self.dropout.attention_output
        )

    def feed_forward(self, hidden: tf.Tensor) -> tf.Tensor:
        """Computes line (6): two dense layers, applied to each position by itself."""
        w = self.weights
        x = self._block_input(hidden, w.feed_forward_gamma, w.feed_forward_beta)

        # One kernel computes dropout(activation(x + bias)). Its result is [B·T, d_inner].
        activation = fused_ops.ACTIVATIONS[self.config.activation]
        x = activation(self.dense(x, w.inner_kernel), w.inner_bias, dropout=self.dropout.activation)

        output = self.dense(x, w.outer_kernel) + w.outer_bias
        dropout = self.dropout.feed_forward_output
        return self._add_residual(
            hidden, output, w.feed_forward_gamma, w.feed_forward_beta, dropout
        )

    def project_to_heads(
        self, hidden: tf.Tensor, kernel: tf.Tensor, batch_size: int
    ) -> list[tf.Tensor]:
        """Projects [B·T, D] with a `kernel` [D, n·N·H], and returns n tensors [N, B, T, H]."""
        x = self._block_input(hidden, self.weights.attention_gamma, self.weights.attention_beta)
        length = hidden.shape[0] // batch_size
        shape = [batch_size, length, -1, self.config.n_head, self.config.d_head]
        projected = tf.reshape(self.dense(x, kernel), shape)
        return list(tf.unstack(tf.transpose(projected, [2, 3, 0, 1, 4])))

    def memory_keys_and_values(self, inputs: tf.Tensor, batch_size: int) -> list[tf.Tensor]:
        """Projects earlier inputs of this layer, [B·M, D], which need no queries."""
        query_columns = self.config.n_head * self.config.d_head
        kernel = tf.slice(self.weights.qkv_kernel, [0, query_columns], [-1, -1])
        return self.project_to_heads(inputs, kernel, batch_size)

    def project_positions(self, encoding: tf.Tensor) -> tf.Tensor:
        """Multiplies the positional encoding [R, D] by W_k,R, and returns [N, R, H]."""
        projected = self.dense(encoding, self.weights.position_kernel)
        by_head = tf.reshape(projected, [-1, self.config.n_head, self.config.d_head])
        return tf.transpose(by_head, [1, 0, 2])

    def dense(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Multiplies by a weight matrix. Decoding on a CPU overrides this with a faster form."""
        return tf.matmul(x, kernel)

    def _block_input(self, hidden: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        if not self.config.pre_lnorm:
            return hidden
        return fused_ops.layer_norm(hidden, gamma, beta, epsilon=self.config.layer_norm_epsilon)

    def _add_residual(
        self,
        hidden: tf.Tensor,
        output: tf.Tensor,
        gamma: tf.Tensor,
        beta: tf.Tensor,
        dropout: Dropout,
    ) -> tf.Tensor:
        if self.config.pre_lnorm:
            return hidden + apply_dropout(output, dropout)
        # One kernel computes LayerNorm(hidden + dropout(output)).
        return fused_ops.residual_layer_norm(
            hidden, output, gamma, beta, dropout=dropout, epsilon=self.config.layer_norm_epsilon
        )


# 5. The memory (the paper's section 3.2)


class SegmentMemory(NamedTuple):
    """The paper's memory: a layer's inputs for the M tokens before the segment.

    Training changes the weights at every step, so it projects these to keys and values each time.
    Inference keeps the keys and values instead: see inference/kv_cache.py.
    """

    inputs: tf.Tensor  # [B, M, D]
    positional_encoding: tf.Tensor  # [R, D]
    visible: tf.Tensor  # [T, K]

    @property
    def batch_size(self) -> int:
        return int(self.inputs.shape[0])

    def extend(self, layer: Layer, keys: tf.Tensor, values: tf.Tensor) -> Attended:
        """Puts the memory's keys and values before the segment's, as in lines (1) and (2)."""
        batch_size, mem_len, d_model = self.inputs.shape
        if mem_len:
            inputs = tf.reshape(self.inputs, [-1, d_model])
            memory_keys, memory_values = layer.memory_keys_and_values(inputs, batch_size)
            keys = tf.concat([memory_keys, keys], axis=2)
            values = tf.concat([memory_values, values], axis=2)
        positions = layer.project_positions(self.positional_encoding)
        return Attended(keys, values, positions, self.visible)


def update_memory(memory: tf.Tensor, segment: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Appends a segment [B, T, ...] to a memory [B, M, ...], and keeps the last M tokens.

    Only the segment's first `length` tokens count. The rest are padding.
    """
    joined = tf.concat([memory, segment], axis=1)
    return tf.gather(joined, length + np.arange(memory.shape[1]), axis=1)


# 6. The whole model and its loss


class TransformerXL:
    """A model's weights, with its embedding and its output layer.

    `weights` are what a checkpoint holds. `compute_weights` are what the model multiplies with.
    They are a copy if `execution.dtype` has 16 bits, and otherwise the same variables.
    """

    def __init__(self, config: ModelConfig, source: WeightSource, execution: Execution) -> None:
        self.config = config
        self.execution = execution
        # A model that will never be trained needs no float32 weights beside its 16-bit ones.
        stored_dtype = execution.dtype if execution.inference_only else "float32"
        self.weights = Weights(config, source, stored_dtype)
        self.compute_weights = self.weights.cast(execution.dtype)
        self.match_model = MatchModel(self.compute_weights) if config.match_window else None
        self.embedding = Embedding(self.compute_weights, self.match_model)
        self.softmax = AdaptiveSoftmax(self.compute_weights, SoftmaxBlocks(config, execution))
        self.output_layer = OutputLayer(config, self.softmax, self.match_model, execution.dtype)

    def losses(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns -log P(label) for each token, [B·T]. Training minimizes the mean of these.

        Without a match model, `outputs` are the last layer's hidden states. Training computes the
        losses in training/output_gradient.py, together with their gradient.
        """
        return self.output_layer.losses(outputs, labels)


Compiler = Callable[[Callable[..., tf.Tensor]], Callable[..., tf.Tensor]]


class SegmentForward:
    """The forward pass over one segment: the embedding, then each layer with its memory.

    Training passes `compile_embedding` and `compile_layer`, which compile those two functions with
    their gradients. All layers run the same function, so it is compiled only once.
    """

    def __init__(
        self,
        model: TransformerXL,
        context: ContextConfig,
        compile_embedding: Compiler = lambda function: function,
        compile_layer: Compiler = lambda function: function,
    ) -> None:
        self._model = model
        self._context = context
        self._embed = compile_embedding(model.embedding.combine)
        self._layer = compile_layer(self._run_layer)

    def __call__(
        self,
        embedding_inputs: EmbeddingInputs,
        layers: Sequence[LayerWeights],
        memories: Sequence[tf.Tensor],
        dropout: ModelDropout,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the last layer's output [B·T, D], and each layer's input, for its memory."""
        context = self._context
        keys = context.mem_len + context.tgt_len
        encoding = positional_encoding(keys, self._model.config.d_model, context.clamp_len)
        encoding = tf.cast(encoding, self._model.execution.dtype)
        encoding = apply_dropout(encoding, dropout.positional_encoding)

        hidden = self._embed(embedding_inputs, dropout.embedding)
        layer_inputs = []
        for weights, memory, layer_dropout in zip(layers, memories, dropout.layers, strict=True):
            layer_inputs.append(hidden)
            hidden = self._layer((weights, hidden), memory, encoding, layer_dropout)
        return apply_dropout(hidden, dropout.final), layer_inputs

    def _run_layer(
        self,
        differentiated: tuple[LayerWeights, tf.Tensor],
        memory: tf.Tensor,
        encoding: tf.Tensor,
        dropout: LayerDropout,
    ) -> tf.Tensor:
        """Only the first argument gets a gradient. That is the stop_gradient of line (1)."""
        weights, hidden = differentiated
        distances = key_distances(self._context.mem_len, self._context.tgt_len)
        visible = attention_mask(distances, self._context)
        layer = Layer(self._model.config, weights, dropout)
        return layer(hidden, SegmentMemory(memory, encoding, visible))

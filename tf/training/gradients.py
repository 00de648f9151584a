"""The forward and backward pass of one micro-batch, whose gradients are added to a step's totals.

The gradient comes from three places. A tape differentiates the layers. The output layer has its
gradient in output_gradient.py. The embeddings' gradients are added only to the rows that
were read. Between micro-batches, this module also carries each sequence's memory along.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ..config.model_options import ContextConfig, DropoutConfig
from ..model import EmbeddingInputs, SegmentForward, TransformerXL, update_memory
from ..nn.adaptive_embedding import AdaptiveEmbedding
from ..nn.dropout import dropout_seeds_shape, model_dropout
from ..nn.fused_ops import xla_function
from ..nn.match_model import MatchModel, forget_at_random
from ..nn.padding import PADDING
from ..nn.transfer import to_device
from ..nn.weights import LayerWeights, Weights
from .compiled_gradient import CompiledWithGradient
from .ngram_optimizer import RowGradients
from .output_gradient import output_backward

# What training remembers of each sequence, by the name that a checkpoint stores it under. Each
# tensor is [B, tokens, ...], with the oldest token first. All zeros stand for an empty memory.
Memories = dict[str, tf.Tensor]
# The last `config.ids_before` ids, as float32. PADDING, which is -1, is subtracted from them, so
# that the start of a text is all zeros here too.
RECENT_IDS = "last_ids"


class MicroBatch(NamedTuple):
    """One segment of each sequence in the batch, on the device."""

    ids: tf.Tensor  # [B, T]
    labels: tf.Tensor  # [B, T]
    dropout_seeds: tf.Tensor
    routes: Sequence[tf.Tensor]  # The labels, sorted into the softmax's clusters.


class MicroBatchResult(NamedTuple):
    losses: tf.Tensor  # [B·T]
    mean_loss: tf.Tensor
    hidden: tf.Tensor  # [B·T, D]: the last layer's output
    ngram_gradients: RowGradients | None  # These are sparse, so the caller collects them.


class LabelCount(NamedTuple):
    """How much of a micro-batch is not padding."""

    length: tf.Tensor  # Tokens in each sequence.
    token_weight: tf.Tensor  # One token's weight in the mean loss.


class GradientAccumulator:
    """Adds the gradients of one micro-batch after another to `gradients`.

    It runs the model layer by layer, which suits a GPU, and a large model on a CPU. `memories`
    holds the variables in which the `batch_size` sequences keep their memory.
    """

    def __init__(
        self,
        model: TransformerXL,
        context: ContextConfig,
        dropout_rates: DropoutConfig,
        gradients: Weights,
        batch_size: int,
        *,
        recompute: bool = False,
    ) -> None:
        self._model = model
        self._dropout_rates = dropout_rates
        self.gradients = gradients
        self.seeds_shape: tuple[int, ...] = dropout_seeds_shape(model.config.n_layer)

        compile_function = functools.partial(CompiledWithGradient, xla=model.execution.xla)
        compile_layer = functools.partial(compile_function, recompute=recompute)
        self._forward = SegmentForward(model, context, compile_function, compile_layer)

        config = model.config
        self._layer_names = [f"memory/layer_{index}" for index in range(config.n_layer)]
        shape = (batch_size, context.mem_len, config.d_model)
        self.memories = {
            name: tf.Variable(tf.zeros(shape, model.execution.dtype)) for name in self._layer_names
        }
        if config.ids_before:
            self.memories[RECENT_IDS] = tf.Variable(tf.zeros((batch_size, config.ids_before)))

    def send(self, ids: tf.Tensor, labels: tf.Tensor, dropout_seeds: tf.Tensor) -> Any:
        """Copies a micro-batch to the device, and returns it as `accumulate` needs it."""
        routes = self._model.softmax.blocks.route(labels)
        return MicroBatch(*to_device([ids, labels, dropout_seeds, routes]))

    def accumulate(self, batch: Any, loss_scale: tf.Tensor) -> MicroBatchResult:
        """Adds the gradients of `loss_scale` times the mean loss, and advances the memories."""
        memories = {name: variable.value() for name, variable in self.memories.items()}
        count = _count_labels(batch.labels)
        result, memories = self._forward_and_backward(
            batch, memories, count, loss_scale, self.gradients.variables
        )
        self._store(memories)
        return result

    def _forward_and_backward(
        self,
        batch: MicroBatch,
        memories: Memories,
        count: LabelCount,
        loss_scale: tf.Tensor,
        gradient_variables: dict[str, list[tf.Variable]],
    ) -> tuple[MicroBatchResult, Memories]:
        """Adds to `gradient_variables`. Returns the result, and the memories after this segment."""
        model = self._model
        gradients = self.gradients.with_variables(gradient_variables)
        dropout = model_dropout(self._dropout_rates, batch.dropout_seeds)
        recent_ids = memories[RECENT_IDS] + PADDING if RECENT_IDS in memories else None

        # Forward: the embedding and the layers, under a tape.
        matches = None
        if model.match_model:
            window = forget_at_random(recent_ids, dropout.match_window)
            matches = model.match_model.find(batch.ids, window)
        embedding_inputs = model.embedding.look_up(batch.ids, recent_ids, matches)
        layers = model.compute_weights.layers()
        layer_memories = [memories[name] for name in self._layer_names]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([embedding_inputs, layers])
            hidden, layer_inputs = self._forward(embedding_inputs, layers, layer_memories, dropout)

        # Backward: first the output layer, and then the rest through the tape.
        loss_weight = loss_scale * count.token_weight
        losses, d_hidden = output_backward(
            model, hidden, matches, batch.labels, batch.routes, loss_weight, gradients
        )
        d_embedding, d_layers = tape.gradient(hidden, [embedding_inputs, layers], d_hidden)
        self._add_layer_gradients(gradients.stacked_layers(), d_layers)
        ngram_gradients = self._add_embedding_gradients(
            gradients, d_embedding, batch.ids, recent_ids
        )

        # The new memories wait until the backward pass has freed its activations.
        with tf.control_dependencies(d_embedding.tokens.vectors):
            memories = self._advance(memories, layer_inputs, batch.ids, count.length)
        mean_loss = tf.reduce_sum(losses) * count.token_weight
        return MicroBatchResult(losses, mean_loss, hidden, ngram_gradients), memories

    def _add_embedding_gradients(
        self, totals: Weights, gradients: EmbeddingInputs, ids: tf.Tensor, recent_ids: tf.Tensor
    ) -> RowGradients | None:
        """Adds to `totals`. The n-gram embeddings have none, so their gradients are returned."""
        token_totals = AdaptiveEmbedding(totals)
        token_totals.scatter_add(ids, gradients.tokens)
        if gradients.match_inputs:
            _, d_kernel = gradients.match_inputs
            MatchModel(totals).input_kernel.assign_add(d_kernel, read_value=False)
        ngrams = self._model.embedding.ngrams
        if not ngrams:
            return None
        return RowGradients(ngrams.row_indices(ids, recent_ids), gradients.ngram_rows)

    def _add_layer_gradients(self, totals: LayerWeights, layers: Sequence[LayerWeights]) -> None:
        # Compiled, this takes a GPU few launches, but would take a CPU a copy of all the gradients.
        add = xla_function(_add_to_stacks) if self._model.execution.xla else _add_to_stacks
        add(totals, layers)

    def _advance(
        self, memories: Memories, layer_inputs: list[tf.Tensor], ids: tf.Tensor, length: tf.Tensor
    ) -> Memories:
        segment = dict(zip(self._layer_names, layer_inputs, strict=True))
        segment[RECENT_IDS] = tf.cast(ids - PADDING, tf.float32)
        return {name: _advance_memory(old, segment[name], length) for name, old in memories.items()}

    def _store(self, memories: Memories) -> None:
        for name, variable in self.memories.items():
            variable.assign(memories[name], read_value=False)


class CpuWorkersAccumulator(GradientAccumulator):
    """Divides each micro-batch's sequences among CPU workers, which run side by side.

    A small model's matrix products gain little from a second core. So each worker runs the whole
    forward and backward pass as one XLA program, on its own sequences and with its own gradients.
    """

    def __init__(
        self,
        model: TransformerXL,
        context: ContextConfig,
        dropout_rates: DropoutConfig,
        gradients: Weights,
        batch_size: int,
        *,
        recompute: bool = False,
    ) -> None:
        super().__init__(model, context, dropout_rates, gradients, batch_size, recompute=recompute)
        workers = min(model.execution.cpu_workers, batch_size)
        self._batch_sizes = [len(range(worker, batch_size, workers)) for worker in range(workers)]
        self._worker_gradients = [gradients, *(gradients.zeros_like() for _ in range(workers - 1))]
        self._worker_program = xla_function(self._forward_and_backward)
        self.seeds_shape = (workers, *self.seeds_shape)

    def send(self, ids: tf.Tensor, labels: tf.Tensor, dropout_seeds: tf.Tensor) -> Any:
        """Returns a list with each worker's part of the micro-batch."""
        parts = zip(self._split(ids), self._split(labels), tf.unstack(dropout_seeds), strict=True)
        return [GradientAccumulator.send(self, *part) for part in parts]

    def accumulate(self, batch: Any, loss_scale: tf.Tensor) -> MicroBatchResult:
        """Takes the list that `send` returned. Otherwise it does what the base class does."""
        count = _count_labels(tf.concat([part.labels for part in batch], axis=0))
        split_memories = {name: self._split(memory) for name, memory in self.memories.items()}
        outputs = []
        for worker, part in enumerate(batch):
            memories = {name: parts[worker] for name, parts in split_memories.items()}
            gradients = self._worker_gradients[worker].variables
            outputs.append(self._worker_program(part, memories, count, loss_scale, gradients))

        result, memories = tf.nest.map_structure(_join_workers, *outputs)
        self._store(memories)
        _move_to_first_worker([gradients.flat() for gradients in self._worker_gradients])
        return result

    def _split(self, sequences: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.split(sequences, self._batch_sizes))


def _join_workers(*values: tf.Tensor | None) -> tf.Tensor | None:
    """Concatenates the workers' rows, or adds up their scalars."""
    if values[0] is None:
        return None
    return tf.concat(values, axis=0) if values[0].shape.rank else tf.add_n(values)


@xla_function
def _move_to_first_worker(gradients_by_worker: list[list[tf.Variable]]) -> None:
    for first, *others in zip(*gradients_by_worker, strict=True):
        for other in others:
            first.assign_add(other)
            other.assign(tf.zeros_like(other))


def _add_to_stacks(totals: LayerWeights, layers: Sequence[LayerWeights]) -> None:
    """Adds each layer's gradients to `totals`, whose variables are stacked over the layers."""
    previous_addition: list[tf.Operation] = []
    for total, *by_layer in zip(totals, *layers, strict=True):
        with tf.control_dependencies(previous_addition):  # Only one stack is alive at a time.
            stacked = tf.cast(tf.stack(by_layer), tf.float32)
        if stacked.shape != total.shape:  # All layers share this bias.
            stacked = tf.reduce_sum(stacked, axis=0)
        previous_addition = [total.assign_add(stacked, read_value=False)]


@xla_function
def _count_labels(labels: tf.Tensor) -> LabelCount:
    is_label = labels != PADDING
    length = tf.reduce_max(tf.reduce_sum(tf.cast(is_label, tf.int64), axis=1))
    return LabelCount(length, 1 / tf.reduce_sum(tf.cast(is_label, tf.float32)))


@xla_function
def _advance_memory(memory: tf.Tensor, segment: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """Appends a segment to a memory [B, M, ...]. The segment's first two axes may be joined."""
    batch_size, _, *token_shape = memory.shape
    # A step that overflows under --amp is skipped. Its values must not spoil the steps after it.
    segment = tf.where(tf.math.is_finite(segment), segment, tf.zeros((), segment.dtype))
    return update_memory(memory, tf.reshape(segment, [batch_size, -1, *token_shape]), length)

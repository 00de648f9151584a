"""One segment's gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from .model import Forward, shift_memory
from .nn.adaptive import PADDING, AdaptiveEmbedding
from .nn.kernels import compiled
from .nn.transfer import to_device
from .nn.weights import LayerWeights, Weights


class Segment(NamedTuple):
    """The integers of one chunk, on the device."""

    ids: tf.Tensor
    labels: tf.Tensor
    seeds: tf.Tensor
    routes: Sequence[tf.Tensor]


class Outcome(NamedTuple):
    losses: tf.Tensor  # [B·T]
    mean: tf.Tensor
    hidden: tf.Tensor  # [B·T, D], as the softmax read it


class Backward:
    """Adds the gradients of segments to `gradients`, and keeps the memory of `streams` texts."""

    def __init__(self, forward: Forward, gradients: Weights, streams: int) -> None:
        self.forward, self.gradients = forward, gradients
        self._embedding_gradients = AdaptiveEmbedding(gradients)
        config, dtype = forward.model.config, forward.model.execution.dtype
        shape = (streams, forward.context.mem_len, config.d_model)
        self.memory = tuple(tf.Variable(tf.zeros(shape, dtype)) for _ in range(config.n_layer))

    def send(self, ids: tf.Tensor, labels: tf.Tensor, seeds: tf.Tensor) -> Segment:
        routes = self.forward.model.softmax.route(labels)
        return Segment(*to_device([ids, labels, seeds, routes]))

    def __call__(self, segment: Segment, scale: tf.Tensor) -> Outcome:
        """Adds the gradients of `scale` times the mean loss.

        This is `Forward.__call__` under a tape, which leaves out the two tables at its ends.
        """
        model, (ids, labels, seeds, routes) = self.forward.model, segment
        length, share = _count(labels)
        learnt = model.embedding.look_up(ids), model.embedding.projections(), model.working.layers()
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(learnt)
            memory = [layer.value() for layer in self.memory]
            *inputs, output = self.forward.states(*learnt, memory, seeds)
        losses, d_output = model.softmax.backward(output, routes, scale * share, self.gradients)
        d_vectors, d_projections, d_layers = tape.gradient(output, learnt, d_output)
        self._embedding_gradients.add(ids, d_vectors, d_projections)
        # Compiled, this takes a GPU few launches, but a CPU a second copy of all these gradients.
        (compiled(self._add_to_layers) if model.execution.xla else self._add_to_layers)(d_layers)
        with tf.control_dependencies(d_vectors):  # Once the activations have made room.
            for layer, past, new in zip(self.memory, memory, inputs, strict=True):
                layer.assign(_remembered(past, new, length), read_value=False)
        return Outcome(losses, tf.reduce_sum(losses) * share, output)

    def _add_to_layers(self, layers: Sequence[LayerWeights]) -> None:
        added: list[tf.Operation] = []
        for stack, *own in zip(self.gradients.layer_variables(), *layers, strict=True):
            with tf.control_dependencies(added):  # One stack at a time.
                joined = tf.cast(tf.stack(own), tf.float32)
            joined = joined if joined.shape == stack.shape else tf.reduce_sum(joined, 0)
            added = [stack.assign_add(joined, read_value=False)]


@compiled
def _count(labels: tf.Tensor) -> list[tf.Tensor]:
    """The segment's length without padding, and one token's share of the mean."""
    length = tf.reduce_max(tf.reduce_sum(tf.cast(labels != PADDING, tf.int64), 1))
    return [length, 1 / tf.reduce_sum(tf.cast(labels != PADDING, tf.float32))]


@compiled
def _remembered(memory: tf.Tensor, inputs: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    # Left in the memory, one overflow would spoil the next updates too.
    inputs = tf.where(tf.math.is_finite(inputs), inputs, tf.zeros((), inputs.dtype))
    return shift_memory(memory, inputs, length)

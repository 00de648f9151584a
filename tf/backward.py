"""Segment after segment: adds up their gradients, and carries the texts' state along."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .model import Forward, Segment
from .nn.adaptive import PADDING, AdaptiveEmbedding
from .nn.kernels import compiled
from .nn.transfer import to_device
from .nn.weights import LayerWeights, Weights


class Outcome(NamedTuple):
    losses: tf.Tensor  # [B·T]
    mean: tf.Tensor
    hidden: tf.Tensor  # [B·T, D], as the softmax read it


class Backward:
    """Adds to `gradients`. `state` has the variables of a `model.State` for `streams` texts."""

    def __init__(self, forward: Forward, gradients: Weights, streams: int) -> None:
        self.forward, self.gradients = forward, gradients
        self._embedding_gradients = AdaptiveEmbedding(gradients)
        self.state = {name: tf.Variable(x) for name, x in forward.empty_state(streams).items()}

    def send(self, ids: tf.Tensor, labels: tf.Tensor, seeds: tf.Tensor) -> Segment:
        routes = self.forward.model.softmax.route(labels)
        return Segment(*to_device([ids, labels, seeds, routes]))

    def __call__(self, segment: Segment, scale: tf.Tensor) -> Outcome:
        """Adds the gradients of `scale` times the mean loss."""
        length, share = _count(segment.labels)
        state = {name: variable.value() for name, variable in self.state.items()}
        losses, hidden, added, found = self.forward(segment, state, scale * share, self.gradients)
        (d_vectors, d_projections), d_layers = found
        self._embedding_gradients.add(segment.ids, d_vectors, d_projections)
        # Compiled, this takes a GPU few launches, but a CPU a second copy of all these gradients.
        xla = self.forward.model.execution.xla
        (compiled(self._add_to_layers) if xla else self._add_to_layers)(d_layers)
        with tf.control_dependencies(d_vectors):  # Once the activations have made room.
            for name, variable in self.state.items():
                variable.assign(_remembered(state[name], added[name], length), read_value=False)
        return Outcome(losses, tf.reduce_sum(losses) * share, hidden)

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
def _remembered(old: tf.Tensor, new: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """`old` [B, M, ...] after the first `length` of each stream's `new` tokens, [B·T, ...]."""
    streams, kept, *rest = old.shape
    # Left in the state, one overflow would spoil the next updates too.
    new = tf.where(tf.math.is_finite(new), new, tf.zeros((), new.dtype))
    both = tf.concat([old, tf.reshape(new, [streams, -1, *rest])], axis=1)
    return tf.gather(both, length + np.arange(kept), axis=1)

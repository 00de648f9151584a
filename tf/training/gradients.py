"""Segment after segment: adds up their gradients, and carries the texts' state along."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..model import Forward, Segment, State
from ..nn.adaptive import PADDING, AdaptiveEmbedding
from ..nn.kernels import compiled
from ..nn.ngrams import Rows
from ..nn.transfer import to_device
from ..nn.weights import LayerWeights, Weights, zeros


class Outcome(NamedTuple):
    losses: tf.Tensor  # [B·T]
    mean: tf.Tensor
    hidden: tf.Tensor  # [B·T, D], as the softmax read it
    rows: Rows | None  # The gradient of the tables of pairs.


class Backward:
    """Adds to `gradients`. `state` has the variables of a `model.State` for `streams` texts."""

    def __init__(self, forward: Forward, gradients: Weights, streams: int) -> None:
        self.forward, self.gradients = forward, gradients
        self.seeds_shape: tuple[int, ...] = forward.seeds_shape
        self.state = {name: tf.Variable(x) for name, x in forward.empty_state(streams).items()}

    def send(self, ids: tf.Tensor, labels: tf.Tensor, seeds: tf.Tensor) -> Any:
        routes = self.forward.model.softmax.route(labels)
        return Segment(*to_device([ids, labels, seeds, routes]))

    def __call__(self, sent: Any, scale: tf.Tensor) -> Outcome:
        """Adds the gradients of `scale` times the mean loss."""
        state = {name: variable.value() for name, variable in self.state.items()}
        length, share = _count(sent.labels)
        outcome, state = self._segment(sent, state, length, share, scale, self.gradients.held)
        for name, variable in self.state.items():
            variable.assign(state[name], read_value=False)
        return outcome

    def _segment(
        self,
        segment: Segment,
        state: State,
        length: tf.Tensor,
        share: tf.Tensor,
        scale: tf.Tensor,
        sums: dict[str, list[tf.Variable]],
    ) -> tuple[Outcome, State]:
        gradients = self.gradients.with_variables(sums)
        losses, hidden, added, found = self.forward(segment, state, scale * share, gradients)
        words = AdaptiveEmbedding(gradients)
        words.add(segment.ids, *found.words)
        # Compiled, this takes a GPU few launches, but a CPU a second copy of all these gradients.
        add = compiled(_add_to_layers) if self.forward.model.execution.xla else _add_to_layers
        add(gradients.layer_variables(), found.layers)
        with tf.control_dependencies(found.words[0]):  # Once the activations have made room.
            state = {name: _remembered(old, added[name], length) for name, old in state.items()}
        return Outcome(losses, tf.reduce_sum(losses) * share, hidden, found.ngrams), state


class SharedBackward(Backward):
    """A small product gains little from a second core, so each core gets streams of its own.

    A share's whole segment is one XLA program, which adds to gradients of its own.
    """

    def __init__(self, forward: Forward, gradients: Weights, streams: int, shares: int) -> None:
        super().__init__(forward, gradients, streams)
        self._sizes = [len(range(i, streams, shares)) for i in range(min(shares, streams))]
        self._sums = [gradients, *(Weights(gradients.config, zeros) for _ in self._sizes[1:])]
        self._program = compiled(self._segment)
        self.seeds_shape = (len(self._sizes), *forward.seeds_shape)

    def send(self, ids: tf.Tensor, labels: tf.Tensor, seeds: tf.Tensor) -> Any:
        parts = tf.split(ids, self._sizes), tf.split(labels, self._sizes), tf.unstack(seeds)
        return [Backward.send(self, *share) for share in zip(*parts, strict=True)]

    def __call__(self, sent: Any, scale: tf.Tensor) -> Outcome:
        count = _count(tf.concat([segment.labels for segment in sent], 0))
        split = {name: tf.split(variable, self._sizes) for name, variable in self.state.items()}
        results = [
            self._program(
                segment, {name: split[name][i] for name in split}, *count, scale, own.held
            )
            for i, (segment, own) in enumerate(zip(sent, self._sums, strict=True))
        ]
        outcome, state = tf.nest.map_structure(_joined, *results)
        for name, variable in self.state.items():
            variable.assign(state[name], read_value=False)
        _move_to_first([own.parts for own in self._sums])
        return outcome


def _joined(*shares: tf.Tensor | None) -> tf.Tensor | None:
    if shares[0] is None:
        return None
    return tf.concat(shares, 0) if shares[0].shape.rank else tf.add_n(shares)


@compiled
def _move_to_first(sums: list[list[tf.Variable]]) -> None:
    for first, *others in zip(*sums, strict=True):
        for other in others:
            first.assign_add(other)
            other.assign(tf.zeros_like(other))


def _add_to_layers(stacks: LayerWeights, layers: Sequence[LayerWeights]) -> None:
    added: list[tf.Operation] = []
    for stack, *own in zip(stacks, *layers, strict=True):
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

"""Clipping and the update: LAMB (You et al. 2019) as the original defines it, or Adam."""

import functools
import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from .config.training_options import OptimizerConfig
from .nn.kernels import compiled
from .nn.ngrams import Rows
from .nn.weights import Weights, zeros

BETA_1, BETA_2 = 0.9, 0.999
MAX_WEIGHT_NORM = 10.0
_PRIOR_READS = 30


class Adam:
    """A rule: what it remembers of each weight's gradients, and the direction that gives."""

    slots = ("/Adam", "/Adam_1")  # In a checkpoint, these follow the weight's name.
    uses_trust_ratio = False

    def remember(self, gradient: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> list[tf.Tensor]:
        return [
            BETA_1 * m + (1 - BETA_1) * gradient,
            BETA_2 * v + (1 - BETA_2) * tf.square(gradient),
        ]

    def direction(self, updates: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        mean, square = m * (1 / (1 - BETA_1**updates)), v * (1 / (1 - BETA_2**updates))
        return mean / (tf.sqrt(square) + 1e-8)


class Lamb(Adam):
    slots = ("/LAMB", "/LAMB_1")
    uses_trust_ratio = True

    def direction(self, updates: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        return m / (tf.sqrt(v) + 1e-6)


RULES = {"lamb": Lamb(), "adam": Adam()}


def learning_rate(config: OptimizerConfig, step: int, train_steps: int) -> float:
    """The rate of update `step`, counted from 0: a linear warm-up, then a cosine or a cooldown."""
    if step < config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = min(1.0, (step - config.warmup_steps) / max(1, train_steps - config.warmup_steps))
    left = (1 + math.cos(math.pi * progress)) / 2
    if config.cooldown:
        left = min(1.0, max(0, train_steps - step) / (config.cooldown * train_steps))
    return config.learning_rate * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


class Optimizer:
    """The rule's `slots`, and the `gradients` into which an update's chunks are added.

    `working` is a copy of the weights in 16 bits, to keep up to date.
    """

    def __init__(
        self, weights: Weights, config: OptimizerConfig, working: Weights | None = None
    ) -> None:
        self.config, self.rule = config, RULES[config.optimizer]
        self.weights, self._working = (
            weights.without_ngrams(),
            (working or weights).without_ngrams(),
        )
        self.gradients = Weights(self.weights.config, zeros)
        self.slots = {name: Weights(self.weights.config, zeros) for name in self.rule.slots}
        self.updates = tf.Variable(0.0)  # How many the slots have seen.
        # Three programs, since XLA copies what one program both reads and overwrites.
        fuse = functools.partial(tf.function, jit_compile=config.jit_optimizer, autograph=False)
        self._aim, self._move = fuse(self._update_slots), fuse(self._move_weights)
        self._clear = fuse(self._clear_gradients)

    def apply(self, rate: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """Updates the weights with `scale` times the gradients, and clears the gradients.

        Returns their norm before clipping. If that is not finite, nothing else changes.
        """
        norm, lengths = self._aim(rate, scale)
        self._move(lengths)
        self._clear()
        return norm

    def _update_slots(
        self, rate: tf.Tensor, scale: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns the gradients' norm, and how far each variable is to move in its direction."""
        norm = _norm(self.gradients.parts) * scale
        finite = tf.math.is_finite(norm)
        scale *= self.config.clip / tf.maximum(norm, self.config.clip)
        self.updates.assign_add(tf.cast(finite, tf.float32))
        groups = (self.gradients, *self.slots.values())
        for gradient, *slots in zip(*(group.parts for group in groups), strict=True):
            for slot, new in zip(slots, self.rule.remember(gradient * scale, *slots), strict=True):
                slot.assign(tf.where(finite, new, slot))

        rate, ratio = tf.where(finite, rate, 0.0), self.config.table_lr_ratio
        roles = {name: spec.role for name, spec in self.weights.held_specs.items()}
        lengths = {name: rate * ratio if role == "table" else rate for name, role in roles.items()}
        for name in lengths if self.rule.uses_trust_ratio else ():
            # For its norm, a direction takes its gradient's place, and so needs no memory.
            for part, step in zip(self.gradients.held[name], self._directions(name), strict=True):
                part.assign(step)
            norms = (_norm(g.held[name], name in g.stacked) for g in (self.weights, self.gradients))
            lengths[name] *= _trust_ratio(*norms)
        return norm, lengths

    def _directions(self, name: str) -> Iterator[tf.Tensor]:
        decays = self.config.decay_vectors or self.weights.held_specs[name].role != "vector"
        groups, updates = (self.weights, *self.slots.values()), tf.maximum(self.updates, 1.0)
        for weight, *slots in zip(*(group.held[name] for group in groups), strict=True):
            yield self.rule.direction(updates, *slots) + self.config.decay * decays * weight

    def _move_weights(self, lengths: dict[str, tf.Tensor]) -> None:
        for name, weights in self.weights.held.items():
            stored = self.rule.uses_trust_ratio
            directions = self.gradients.held[name] if stored else self._directions(name)
            for weight, direction in zip(weights, directions, strict=True):
                weight.assign_sub(lengths[name] * direction)
        self._working.follow(self.weights)

    def _clear_gradients(self) -> None:
        for part in self.gradients.parts:  # In place, whereas new zeros would get new memory.
            part.assign(tf.where(tf.math.is_finite(part), part * 0, 0.0))


class RowOptimizer:
    """Adagrad for the tables of pairs, with one number for each row. Only rows that were read move.

    A row starts as if it had been read `_PRIOR_READS` times, or it would learn one place of the
    text by heart. For the same reason all rows shrink, now and then, under --ngram_decay.
    """

    def __init__(self, table: tf.Variable, config: OptimizerConfig) -> None:
        self._table, self._config = table, config
        self.squares = tf.Variable(tf.zeros(table.shape[0]))

    @compiled
    def apply(self, rows: Rows, rate: tf.Tensor, scale: tf.Tensor, norm: tf.Tensor) -> None:
        """`norm` is that of the other gradients. If it is not finite, nothing changes."""
        places, count = tf.reshape(rows.numbers, [-1, 1]), rows.numbers.shape.num_elements()
        gradients = tf.reshape(rows.gradients, [count, -1])
        gradients = tf.where(tf.math.is_finite(norm), gradients * scale, 0.0)
        prior = _PRIOR_READS * tf.reduce_mean(gradients**2)
        # The last mention of a row gets the sum of all, and the others get zeros.
        last = tf.zeros(self.squares.shape, tf.int32)
        last = tf.gather_nd(tf.tensor_scatter_nd_max(last, places, tf.range(count)), places)
        gradients = tf.math.unsorted_segment_sum(gradients, last, count)
        squares = tf.tensor_scatter_nd_add(self.squares, places, tf.reduce_mean(gradients**2, 1))
        self.squares.assign(squares)
        size = tf.sqrt(tf.gather_nd(squares, places) + prior)[:, None] + 1e-12
        change = rate * self._config.ngram_lr_ratio * gradients / size
        self._table.assign(tf.tensor_scatter_nd_sub(self._table, places, change))

    def decay(self, step: int, rate: float) -> None:
        """This reads the whole table, so it waits until that has a twentieth to lose."""
        config = self._config
        if most := config.learning_rate * config.ngram_decay:
            period = math.ceil(min(0.05 / most, 2**31))
            if step % period == 0:
                self._shrink(tf.constant(math.exp(-rate * config.ngram_decay * period)))

    @compiled
    def _shrink(self, factor: tf.Tensor) -> None:
        self._table.assign(self._table * factor)


def _trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor) -> tf.Tensor:
    usable = (weight_norm > 0) & (update_norm > 0)
    return tf.where(usable, tf.minimum(weight_norm, MAX_WEIGHT_NORM) / update_norm, 1.0)


def _norm(parts: Sequence[tf.Variable], by_layer: bool = False) -> tf.Tensor:
    """LAMB's norms span one checkpoint variable: all of its parts, and one layer of a stack."""
    axes = list(range(1, parts[0].shape.rank)) if by_layer else None
    return tf.sqrt(sum(tf.reduce_sum(tf.square(p), axes, keepdims=by_layer) for p in parts))

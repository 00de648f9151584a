"""Clipping and the update: LAMB (You et al. 2019) as the original defines it, or Adam."""

import functools
import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from .config.training import OptimizerConfig
from .nn.weights import Weights, zeros

BETA_1, BETA_2 = 0.9, 0.999
LAMB_EPSILON, ADAM_EPSILON = 1e-6, 1e-8
MAX_WEIGHT_NORM = 10.0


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
    """The moments of every weight, and the `gradients` into which an update's chunks are added.

    `working` is a copy of the weights in 16 bits, to keep up to date.
    """

    def __init__(
        self, weights: Weights, config: OptimizerConfig, working: Weights | None = None
    ) -> None:
        self.config, self.weights, self._working = config, weights, working or weights
        self.gradients, self.m, self.v = (Weights(weights.config, zeros) for _ in range(3))
        self.updates = tf.Variable(0.0)  # Behind m and v; Adam's bias correction needs it.
        # Three programs, since XLA copies what one program both reads and overwrites.
        fuse = functools.partial(tf.function, jit_compile=config.jit_optimizer, autograph=False)
        self._aim, self._move = fuse(self._update_moments), fuse(self._move_weights)
        self._clear = fuse(self._clear_gradients)

    def apply(self, rate: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """Updates the weights with `scale` times the gradients, and clears the gradients.

        Returns their norm before clipping. If that is not finite, nothing else changes.
        """
        norm, lengths = self._aim(rate, scale)
        self._move(lengths)
        self._clear()
        return norm

    def _update_moments(
        self, rate: tf.Tensor, scale: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Returns the gradients' norm, and how far each variable is to move in its direction."""
        norm = _norm(self.gradients.parts) * scale
        finite = tf.math.is_finite(norm)
        scale *= self.config.clip / tf.maximum(norm, self.config.clip)
        self.updates.assign_add(tf.cast(finite, tf.float32))
        for slot, m, v in zip(self.gradients.parts, self.m.parts, self.v.parts, strict=True):
            gradient = slot * scale
            m.assign(tf.where(finite, BETA_1 * m + (1 - BETA_1) * gradient, m))
            v.assign(tf.where(finite, BETA_2 * v + (1 - BETA_2) * tf.square(gradient), v))

        lengths = dict.fromkeys(self.weights.held, tf.where(finite, rate, 0.0))
        for name in lengths if self.config.optimizer == "lamb" else ():
            # For its norm, a direction takes its gradient's place, and so needs no memory.
            for slot, step in zip(self.gradients.held[name], self._directions(name), strict=True):
                slot.assign(step)
            norms = (_norm(g.held[name], name in g.stacked) for g in (self.weights, self.gradients))
            lengths[name] *= _trust_ratio(*norms)
        return norm, lengths

    def _directions(self, name: str) -> Iterator[tf.Tensor]:
        is_vector = name.endswith(("bias", "b", "gamma", "beta"))
        decay = self.config.decay if self.config.decay_vectors or not is_vector else 0.0
        groups = (self.weights, self.m, self.v)
        for weight, m, v in zip(*(group.held[name] for group in groups), strict=True):
            if self.config.optimizer == "lamb":
                step = m / (tf.sqrt(v) + LAMB_EPSILON)
            else:
                updates = tf.maximum(self.updates, 1.0)
                mean, square = m * (1 / (1 - BETA_1**updates)), v * (1 / (1 - BETA_2**updates))
                step = mean / (tf.sqrt(square) + ADAM_EPSILON)
            yield step + decay * weight

    def _move_weights(self, lengths: dict[str, tf.Tensor]) -> None:
        for name, weights in self.weights.held.items():
            stored = self.config.optimizer == "lamb"
            directions = self.gradients.held[name] if stored else self._directions(name)
            for weight, direction in zip(weights, directions, strict=True):
                weight.assign_sub(lengths[name] * direction)
        self._working.follow(self.weights)

    def _clear_gradients(self) -> None:
        for part in self.gradients.parts:  # In place, whereas new zeros would get new memory.
            part.assign(tf.where(tf.math.is_finite(part), part * 0, 0.0))


def _trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor) -> tf.Tensor:
    usable = (weight_norm > 0) & (update_norm > 0)
    return tf.where(usable, tf.minimum(weight_norm, MAX_WEIGHT_NORM) / update_norm, 1.0)


def _norm(parts: Sequence[tf.Variable], by_layer: bool = False) -> tf.Tensor:
    """LAMB's norms span one checkpoint variable: all of its parts, and one layer of a stack."""
    axes = list(range(1, parts[0].shape.rank)) if by_layer else None
    return tf.sqrt(sum(tf.reduce_sum(tf.square(p), axes, keepdims=by_layer) for p in parts))

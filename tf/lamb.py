"""Clipping and the update: LAMB (You et al. 2019) as the original defines it, or Adam."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from .config import OptimizerConfig
from .weights import Weights, zeros

BETA_1, BETA_2 = 0.9, 0.999
LAMB_EPSILON, ADAM_EPSILON = 1e-6, 1e-8
MAX_WEIGHT_NORM = 10.0

Parts = Sequence[tf.Variable]


def learning_rate(config: OptimizerConfig, step: int, train_steps: int) -> float:
    """The rate of update `step`, counted from 0: a linear warm-up, then half a cosine."""
    if step < config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = min(1.0, (step - config.warmup_steps) / max(1, train_steps - config.warmup_steps))
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return config.learning_rate * (config.min_lr_ratio + (1 - config.min_lr_ratio) * cosine)


class Optimizer(tf.Module):
    """The moments of every weight, and the totals into which an update's gradients are added.

    With `whole`, the update is one XLA program, which saves a GPU hundreds of launches. Otherwise
    it is one program for each shape of variable, which a CPU runs as fast and compiles far sooner.
    """

    def __init__(self, weights: Weights, config: OptimizerConfig, *, whole: bool = False) -> None:
        super().__init__()
        self.config = config
        self.weights = weights
        self.gradients, self.m, self.v = (Weights(weights.config, zeros) for _ in range(3))
        self.updates = tf.Variable(0.0)  # Behind m and v; Adam's bias correction needs it.
        fuse = functools.partial(tf.function, jit_compile=config.jit_optimizer, autograph=False)
        self._sum_of_squares = fuse(_sum_of_squares)
        self._update = fuse(self._update_variable)
        self.apply = fuse(self._apply) if whole else self._apply

    def _apply(self, rate: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        """Updates the weights with `scale` times the totals, and clears the totals.

        Returns the gradient's norm before clipping. If that is not finite, nothing else changes.
        """
        names = list(self.weights.specs)
        norm = tf.sqrt(tf.add_n([self._sum_of_squares(self.gradients[n], scale) for n in names]))
        finite = tf.math.is_finite(norm)
        scale *= self.config.clip / tf.maximum(norm, self.config.clip)
        updates = self.updates.assign_add(tf.cast(finite, tf.float32))
        for name in names:
            state = (group[name] for group in (self.weights, self.gradients, self.m, self.v))
            self._update(*state, rate, scale, finite, updates)
        return norm

    def _update_variable(
        self,
        weights: Parts,
        gradients: Parts,
        means: Parts,
        squares: Parts,
        rate: tf.Tensor,
        scale: tf.Tensor,
        finite: tf.Tensor,
        updates: tf.Tensor,
    ) -> None:
        """One checkpoint variable. LAMB's norms span all of its parts."""
        directions = []
        for w, total, m, v in zip(weights, gradients, means, squares, strict=True):
            g = total * scale
            m = m.assign(tf.where(finite, BETA_1 * m + (1 - BETA_1) * g, m))
            v = v.assign(tf.where(finite, BETA_2 * v + (1 - BETA_2) * tf.square(g), v))
            total.assign(tf.zeros_like(total))
            if self.config.optimizer == "lamb":
                step = m / (tf.sqrt(v) + LAMB_EPSILON)
            else:
                step = (
                    m / (1 - BETA_1**updates) / (tf.sqrt(v / (1 - BETA_2**updates)) + ADAM_EPSILON)
                )
            directions.append(step + self.config.decay * w)
        if self.config.optimizer == "lamb":
            rate *= trust_ratio(
                tf.sqrt(_sum_of_squares(weights)), tf.sqrt(_sum_of_squares(directions))
            )
        for w, direction in zip(weights, directions, strict=True):
            w.assign(tf.where(finite, w - rate * direction, w))


def trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor) -> tf.Tensor:
    usable = (weight_norm > 0) & (update_norm > 0)
    return tf.where(usable, tf.minimum(weight_norm, MAX_WEIGHT_NORM) / update_norm, 1.0)


def _sum_of_squares(parts: Sequence[tf.Tensor], scale: tf.Tensor | float = 1.0) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(tf.square(part * scale)) for part in parts])

"""The optimizer of the n-gram embeddings, which moves only the rows that a step has read."""

import math
from typing import NamedTuple

import tensorflow as tf

from ..config.training_options import OptimizerConfig
from ..nn.fused_ops import xla_function

# A row starts as if it had been read this often. Otherwise its first step would be so large that it
# would memorize one place of the text.
_PRIOR_READS = 30
# Weight decay reads the whole matrix, so it is saved up until the rows have this fraction to lose.
_DECAY_AT_ONCE = 0.05
_FIXED_POINT_UNITS = 2.0**36  # Of the largest gradient. An int64 can add up 2**27 such numbers.


class RowGradients(NamedTuple):
    """A sparse gradient: the rows that were read, with repeats, and a gradient for each reading."""

    indices: tf.Tensor  # [...]
    gradients: tf.Tensor  # [..., D]


class NgramOptimizer:
    """Adagrad with one accumulator for each row, in `squares`, and with weight decay."""

    def __init__(self, matrix: tf.Variable, config: OptimizerConfig) -> None:
        self._matrix = matrix
        self._config = config
        self.squares = tf.Variable(tf.zeros(matrix.shape[0]))

    @xla_function
    def apply(
        self,
        rows: RowGradients,
        learning_rate: tf.Tensor,
        gradient_scale: tf.Tensor,
        is_finite: tf.Tensor,
    ) -> None:
        """Takes one step with `gradient_scale` times the gradients, or none unless `is_finite`."""
        indices = tf.reshape(rows.indices, [-1, 1])
        gradients = tf.reshape(rows.gradients, [indices.shape[0], -1])
        gradients = tf.where(is_finite, gradients * gradient_scale, 0.0)
        prior = _PRIOR_READS * tf.reduce_mean(gradients**2)
        gradients = self._sum_repeated_rows(indices, gradients)

        squares = tf.tensor_scatter_nd_add(self.squares, indices, tf.reduce_mean(gradients**2, 1))
        self.squares.assign(squares)
        typical_size = tf.sqrt(tf.gather_nd(squares, indices) + prior)[:, None] + 1e-12
        change = learning_rate * self._config.ngram_lr_ratio * gradients / typical_size
        self._matrix.assign(tf.tensor_scatter_nd_sub(self._matrix, indices, change))

    def decay(self, step: int, learning_rate: float) -> None:
        """Applies --ngram_decay. Call it at every step; it acts only once in several."""
        decay_at_peak = self._config.learning_rate * self._config.ngram_decay
        if not decay_at_peak:
            return
        period = math.ceil(min(_DECAY_AT_ONCE / decay_at_peak, 2**31))
        if step % period == 0:
            self._shrink(tf.constant(math.exp(-learning_rate * self._config.ngram_decay * period)))

    @xla_function
    def _shrink(self, factor: tf.Tensor) -> None:
        self._matrix.assign(self._matrix * factor)

    def _sum_repeated_rows(self, indices: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
        """Gives the last reading of each row the sum of all its gradients, and the others zeros."""
        readings = indices.shape[0]
        no_reading = tf.zeros(self.squares.shape, tf.int32)
        last_of_row = tf.tensor_scatter_nd_max(no_reading, indices, tf.range(readings))
        last_reading = tf.gather_nd(last_of_row, indices)

        # A GPU adds in no fixed order, and a sum of floats depends on the order. A sum of integers
        # does not, so the ranks' copies of the matrix stay identical.
        unit = tf.maximum(tf.reduce_max(tf.abs(gradients)), 1e-20) / _FIXED_POINT_UNITS
        in_units = tf.cast(gradients / unit, tf.int64)
        sums = tf.math.unsorted_segment_sum(in_units, last_reading, readings)
        return tf.cast(sums, tf.float32) * unit

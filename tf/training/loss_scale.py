"""Dynamic loss scaling, for training in float16.

Small gradients underflow in float16. So the loss is multiplied by a large scale before the backward
pass, and the gradients are divided by it before the optimizer's step. If they overflow instead, the
step is skipped and the scale is halved. After many finite steps in a row, the scale is doubled.
"""

import tensorflow as tf

DOUBLE_SCALE_AFTER = 2000  # Finite steps in a row.
_LARGEST_FIRST_EXPONENT = 15


def first_loss_scale(tokens_per_micro_batch: int) -> float:
    """Returns 32,768, or less for a tiny batch, in which each token's gradient is large."""
    return 2.0 ** min(_LARGEST_FIRST_EXPONENT, 8 + tokens_per_micro_batch.bit_length())


def next_loss_scale(scale: tf.Tensor, finite_in_a_row: tf.Tensor) -> tf.Tensor:
    """Returns the scale after a step. `finite_in_a_row` is 0 if that step has overflowed."""
    is_time_to_grow = finite_in_a_row % DOUBLE_SCALE_AFTER == 0
    factor = tf.where(finite_in_a_row == 0, 0.5, tf.where(is_time_to_grow, 2.0, 1.0))
    return tf.maximum(scale * factor, 1.0)

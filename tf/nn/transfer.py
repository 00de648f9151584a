"""Sends a step's integers from the host to the device in a single copy."""

from typing import Any

import numpy as np
import tensorflow as tf


def to_device(tensors: Any) -> Any:
    """Returns a nest of the host's integer tensors on the device, as int64.

    Left alone, TensorFlow would copy each tensor by itself, and an int32 tensor again for every
    use. Only the first dimension of a tensor may be unknown.
    """
    flat = tf.nest.flatten(tensors)
    with tf.device("CPU"):
        packed = tf.concat([tf.reshape(tf.cast(tensor, tf.int64), [-1]) for tensor in flat], 0)
        offsets = [0]
        for tensor in flat:
            size = tensor.shape.num_elements() or tf.size(tensor)
            offsets.append(offsets[-1] + size)

    unpacked = []
    for index, tensor in enumerate(flat):
        shape = [tensor.shape[0] or -1, *tensor.shape[1:]]
        unpacked.append(tf.reshape(packed[offsets[index] : offsets[index + 1]], shape))
    return tf.nest.pack_sequence_as(tensors, unpacked)


def on_host(array: np.ndarray | np.generic) -> tf.Tensor:
    """Returns a tensor in the host's memory. TensorFlow might put a plain array on the device."""
    with tf.device("CPU"):
        return tf.constant(array)

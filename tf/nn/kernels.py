"""The work between matrix products, each piece one XLA kernel forwards and one backwards.

A new kernel is `derived` from its forward pass. Those of NVIDIA's layer have gradients written by
hand, which keep less and run sooner; the tests hold each against the derived one.

Dropout masks are a hash of a seed and of each element's place. They cost no memory, since the
backward pass computes them again, and they are the same on every device and after a resume.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

compiled = functools.partial(tf.function, jit_compile=True, autograph=False)


class Dropout(NamedTuple):
    """A rate, and the mask that `seeds[number]` picks.

    A seed is two uint32. Picking it inside a kernel spares a GPU the launches that would outside.
    """

    rate: float = 0.0
    seeds: tf.Tensor | None = None
    number: int = 0


class Kernel:
    """A function of some tensors, which get gradients, and of keyword arguments, which do not.

    `forward` returns its output, then anything more that it keeps. `backward(upstream, *needed)`
    returns the inputs' gradients, and `needs(inputs, results, **options)` picks what it needs.
    """

    def __init__(
        self, forward: Callable[..., Any], backward: Callable[..., Any], needs: Callable[..., Any]
    ) -> None:
        self.plain, self._needs = forward, needs
        self._forward, self._backward = compiled(forward), compiled(backward)

    def __call__(self, *inputs: tf.Tensor, **options: Any) -> tf.Tensor:
        @tf.custom_gradient
        def run(*inputs: tf.Tensor) -> tuple[tf.Tensor, object]:
            plain = list(map(tf.stop_gradient, inputs))  # Or a tape would derive a gradient too.
            results = self._forward(*plain, **options)
            needed = self._needs(plain, results, **options)
            return results[0], lambda upstream: self._backward(upstream, *needed)

        return run(*inputs)


def derived(forward: Callable[..., Any]) -> Kernel:
    """It keeps the inputs, and its backward pass runs `forward` again under a tape."""

    def backward(upstream: tf.Tensor, inputs: list[tf.Tensor], options: dict[str, Any]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = forward(*inputs, **options)[0]
        return tape.gradient(output, inputs, upstream)

    return Kernel(forward, backward, lambda x, y, **options: [x, options])


def dropout(x: tf.Tensor, drop: Dropout) -> tf.Tensor:
    return _dropout_kernel(x, drop=drop) if drop.rate else x


def _masked(x: tf.Tensor, drop: Dropout) -> tf.Tensor:
    if not drop.rate or drop.seeds is None:
        return x
    columns, seed = x.shape[-1], drop.seeds[drop.number]
    rows = tf.cast(tf.range(x.shape.num_elements() // columns), tf.uint32)
    # With the seed added last, TensorFlow would fold the rest into a constant as large as `x`.
    bits = (rows * columns + seed[0])[:, None] + tf.cast(tf.range(columns), tf.uint32)
    # MurmurHash3's finalizer, with the other half of the seed mixed in half way.
    bits = (bits ^ tf.bitwise.right_shift(bits, 16)) * 0x85EBCA6B ^ seed[1]
    bits = (bits ^ tf.bitwise.right_shift(bits, 13)) * 0xC2B2AE35
    kept, zero = tf.reshape(x, bits.shape) * (1 / (1 - drop.rate)), tf.zeros((), x.dtype)
    return tf.reshape(tf.where(bits >= int(drop.rate * 2**32), kept, zero), x.shape)


def _dropout(x: tf.Tensor, *, drop: Dropout) -> list[tf.Tensor]:
    return [_masked(x, drop)]


def _relu(x: tf.Tensor, bias: tf.Tensor, *, drop: Dropout) -> list[tf.Tensor]:
    return [_masked(tf.nn.relu(x + bias), drop)]


def _relu_gradient(upstream: tf.Tensor, y: tf.Tensor, rate: float) -> list[tf.Tensor]:
    d_x = tf.where(y > 0, upstream * (1 / (1 - rate)), tf.zeros((), y.dtype))
    return [d_x, tf.cast(tf.reduce_sum(_float(d_x), 0), y.dtype)]


def _gelu(x: tf.Tensor, bias: tf.Tensor, *, drop: Dropout) -> list[tf.Tensor]:
    x, dtype = _float(x + bias), x.dtype
    return [_masked(tf.cast(x * (1 + tf.math.erf(x * 0.5**0.5)) / 2, dtype), drop)]


def _norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, *, epsilon: float) -> list[tf.Tensor]:
    """LayerNorm over rows, with the statistics in float32."""
    centred = _float(x) - _row_mean(_float(x))
    scale = tf.math.rsqrt(_row_mean(tf.square(centred)) + epsilon)
    normal = centred * scale
    return [tf.cast(normal * gamma + beta, x.dtype), normal, scale]


def _add_and_norm(
    residual: tf.Tensor, x: tf.Tensor, *gamma_and_beta: tf.Tensor, drop: Dropout, epsilon: float
) -> list[tf.Tensor]:
    total = _float(residual) + _float(_masked(x, drop))
    output, normal, scale = _norm(total, *gamma_and_beta, epsilon=epsilon)
    return [tf.cast(output, x.dtype), tf.cast(normal, x.dtype), scale]


def _add_and_norm_gradient(
    upstream: tf.Tensor, gamma: tf.Tensor, normal: tf.Tensor, scale: tf.Tensor, drop: Dropout
) -> list[tf.Tensor]:
    d_y, normal = _float(upstream), _float(normal)
    d_normal = d_y * gamma
    d_total = scale * (d_normal - _row_mean(d_normal) - normal * _row_mean(d_normal * normal))
    d_total = tf.cast(d_total, upstream.dtype)
    return [d_total, _masked(d_total, drop), tf.reduce_sum(d_y * normal, 0), tf.reduce_sum(d_y, 0)]


def _attend(
    content: tf.Tensor, position: tf.Tensor, *, visible: tf.Tensor, shift: Callable[..., tf.Tensor]
) -> list[tf.Tensor]:
    """softmax(content + shift(position)) over the visible keys, summed in float32."""
    scores = _float(content) + _float(shift(position, content.shape[-1]))
    return [tf.cast(tf.nn.softmax(tf.where(visible, scores, -1e30)), content.dtype)]


def _attend_gradient(
    upstream: tf.Tensor, y: tf.Tensor, width: int, shift: Callable[..., tf.Tensor]
) -> list[tf.Tensor]:
    weighted = _float(upstream) * _float(y)
    d_scores = tf.cast(weighted - _float(y) * tf.reduce_sum(weighted, -1, keepdims=True), y.dtype)
    position = tf.zeros([*y.shape[:-1], width], y.dtype)
    with tf.GradientTape() as tape:  # The shift is linear, so any input gives its gradient.
        tape.watch(position)
        shifted = shift(position, y.shape[-1])
    return [d_scores, tape.gradient(shifted, position, d_scores)]


def _row_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)


def _float(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


_dropout_kernel = Kernel(_dropout, _masked, lambda x, y, drop: [drop])
ACTIVATIONS = {
    "relu": Kernel(_relu, _relu_gradient, lambda x, y, drop: [y[0], drop.rate]),
    "gelu": derived(_gelu),
}
norm = derived(_norm)
add_and_norm = Kernel(
    _add_and_norm, _add_and_norm_gradient, lambda x, y, drop, epsilon: [x[2], y[1], y[2], drop]
)
attend = Kernel(
    _attend, _attend_gradient, lambda x, y, visible, shift: [y[0], x[1].shape[-1], shift]
)

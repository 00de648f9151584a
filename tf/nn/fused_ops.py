"""The element-wise work between a layer's matrix products, fused by XLA.

Each operation is one XLA kernel in the forward pass and one in the backward pass, so it reads and
writes its tensors once. To add one, subclass `FusedOp` and write `forward`. The operations of
NVIDIA's layer also have a `backward` written by hand, which is faster and saves less. The tests
compare each of those with automatic differentiation.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .dropout import Dropout, mask_and_rescale

xla_function = functools.partial(tf.function, jit_compile=True, autograph=False)

# Turns scores by distance [..., T, W] into scores by key [..., T, K], given K.
Shift = Callable[[tf.Tensor, int], tf.Tensor]
_MASKED_SCORE = -1e30


class FusedOp(abc.ABC):
    """An operation with a custom gradient, much like PyTorch's `autograd.Function`.

    Positional arguments are tensors that get a gradient. Keyword arguments get none.
    """

    def __init__(self) -> None:
        self._compiled_forward = xla_function(self.forward)
        self._compiled_backward = xla_function(self.backward)

    def __call__(self, *inputs: tf.Tensor, **options: Any) -> tf.Tensor:
        @tf.custom_gradient
        def run(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            # Without stop_gradient, an outer tape would also differentiate the forward kernel.
            detached = [tf.stop_gradient(tensor) for tensor in inputs]
            results = self._compiled_forward(*detached, **options)
            saved = self.save_for_backward(detached, results, options)
            return results[0], lambda upstream: self._compiled_backward(upstream, *saved)

        return run(*inputs)

    @abc.abstractmethod
    def forward(self, *inputs: Any, **options: Any) -> list[tf.Tensor]:
        """Returns the output, followed by any intermediate values that `backward` needs."""

    def save_for_backward(
        self, inputs: list[tf.Tensor], results: list[tf.Tensor], options: dict[str, Any]
    ) -> list[Any]:
        """Returns the arguments that `backward` gets after the output's gradient."""
        return [inputs, options]

    def backward(self, upstream: tf.Tensor, *saved: Any) -> list[tf.Tensor]:
        """Returns the inputs' gradients. By default, this runs `forward` again under a tape."""
        inputs, options = saved
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = self.forward(*inputs, **options)[0]
        return list(tape.gradient(output, inputs, upstream))


class _DropoutOp(FusedOp):
    def forward(self, x: tf.Tensor, *, dropout: Dropout) -> list[tf.Tensor]:
        return [mask_and_rescale(x, dropout)]

    def save_for_backward(
        self, inputs: list[tf.Tensor], results: list[tf.Tensor], options: dict[str, Any]
    ) -> list[Any]:
        return [options["dropout"]]

    def backward(self, upstream: tf.Tensor, *saved: Any) -> list[tf.Tensor]:
        [dropout] = saved
        return [mask_and_rescale(upstream, dropout)]


class _Relu(FusedOp):
    """dropout(relu(x + bias))"""

    def forward(self, x: tf.Tensor, bias: tf.Tensor, *, dropout: Dropout) -> list[tf.Tensor]:
        return [mask_and_rescale(tf.nn.relu(x + bias), dropout)]

    def save_for_backward(
        self, inputs: list[tf.Tensor], results: list[tf.Tensor], options: dict[str, Any]
    ) -> list[Any]:
        return [results[0], options["dropout"].rate]

    def backward(self, upstream: tf.Tensor, *saved: Any) -> list[tf.Tensor]:
        output, dropout_rate = saved
        # The output is positive exactly where both the ReLU and the dropout let the input through.
        rescaled = upstream * (1 / (1 - dropout_rate))
        d_x = tf.where(output > 0, rescaled, tf.zeros((), output.dtype))
        d_bias = tf.reduce_sum(_float32(d_x), axis=0)
        return [d_x, tf.cast(d_bias, output.dtype)]


class _Gelu(FusedOp):
    """dropout(gelu(x + bias))"""

    def forward(self, x: tf.Tensor, bias: tf.Tensor, *, dropout: Dropout) -> list[tf.Tensor]:
        biased = _float32(x + bias)
        activated = biased * (1 + tf.math.erf(biased * 0.5**0.5)) / 2
        return [mask_and_rescale(tf.cast(activated, x.dtype), dropout)]


class _LayerNorm(FusedOp):
    """LayerNorm(x), with its statistics in float32."""

    def forward(
        self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, *, epsilon: float
    ) -> list[tf.Tensor]:
        normalized, _ = _normalize(_float32(x), epsilon)
        return [tf.cast(normalized * gamma + beta, x.dtype)]


class _ResidualLayerNorm(FusedOp):
    """LayerNorm(residual + dropout(x)), with the sum and the statistics in float32."""

    def forward(
        self,
        residual: tf.Tensor,
        x: tf.Tensor,
        gamma: tf.Tensor,
        beta: tf.Tensor,
        *,
        dropout: Dropout,
        epsilon: float,
    ) -> list[tf.Tensor]:
        total = _float32(residual) + _float32(mask_and_rescale(x, dropout))
        normalized, inverse_std = _normalize(total, epsilon)
        output = normalized * gamma + beta
        return [tf.cast(output, x.dtype), tf.cast(normalized, x.dtype), inverse_std]

    def save_for_backward(
        self, inputs: list[tf.Tensor], results: list[tf.Tensor], options: dict[str, Any]
    ) -> list[Any]:
        _, _, gamma, _ = inputs
        _, normalized, inverse_std = results
        return [gamma, normalized, inverse_std, options["dropout"]]

    def backward(self, upstream: tf.Tensor, *saved: Any) -> list[tf.Tensor]:
        gamma, normalized, inverse_std, dropout = saved
        d_output = _float32(upstream)
        normalized = _float32(normalized)
        d_gamma = tf.reduce_sum(d_output * normalized, axis=0)
        d_beta = tf.reduce_sum(d_output, axis=0)

        d_normalized = d_output * gamma
        through_mean = _row_mean(d_normalized)
        through_variance = normalized * _row_mean(d_normalized * normalized)
        d_total = inverse_std * (d_normalized - through_mean - through_variance)
        d_total = tf.cast(d_total, upstream.dtype)
        return [d_total, mask_and_rescale(d_total, dropout), d_gamma, d_beta]


class _AttentionSoftmax(FusedOp):
    """softmax(content_scores + shift(position_scores)) over the visible keys, in float32."""

    def forward(
        self,
        content_scores: tf.Tensor,
        position_scores: tf.Tensor,
        *,
        shift: Shift,
        visible: tf.Tensor,
    ) -> list[tf.Tensor]:
        keys = content_scores.shape[-1]
        scores = _float32(content_scores) + _float32(shift(position_scores, keys))
        weights = tf.nn.softmax(tf.where(visible, scores, _MASKED_SCORE))
        return [tf.cast(weights, content_scores.dtype)]

    def save_for_backward(
        self, inputs: list[tf.Tensor], results: list[tf.Tensor], options: dict[str, Any]
    ) -> list[Any]:
        _, position_scores = inputs
        return [results[0], position_scores.shape[-1], options["shift"]]

    def backward(self, upstream: tf.Tensor, *saved: Any) -> list[tf.Tensor]:
        weights, distances, shift = saved
        weighted = _float32(upstream) * _float32(weights)
        d_scores = weighted - _float32(weights) * tf.reduce_sum(weighted, -1, keepdims=True)
        d_scores = tf.cast(d_scores, weights.dtype)

        # The shift is linear, so its gradient is the same at any input. Zeros need not be saved.
        any_input = tf.zeros([*weights.shape[:-1], distances], weights.dtype)
        with tf.GradientTape() as tape:
            tape.watch(any_input)
            shifted = shift(any_input, weights.shape[-1])
        return [d_scores, tape.gradient(shifted, any_input, d_scores)]


def _normalize(x: tf.Tensor, epsilon: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row with mean 0 and variance 1, and the factor that it was scaled by."""
    centred = x - _row_mean(x)
    inverse_std = tf.math.rsqrt(_row_mean(tf.square(centred)) + epsilon)
    return centred * inverse_std, inverse_std


def _row_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, axis=-1, keepdims=True)


def _float32(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32)


ACTIVATIONS: dict[str, FusedOp] = {"relu": _Relu(), "gelu": _Gelu()}  # The values of --activation.
layer_norm = _LayerNorm()
residual_layer_norm = _ResidualLayerNorm()
attention_softmax = _AttentionSoftmax()
_dropout_op = _DropoutOp()


def apply_dropout(x: tf.Tensor, dropout: Dropout) -> tf.Tensor:
    """Applies dropout in a kernel of its own, or does nothing if the rate is 0."""
    return _dropout_op(x, dropout=dropout) if dropout.rate else x

"""Compiles a function's forward and backward pass as two programs, with little saved between them.

TensorFlow does this for any tf.function, but its forward program also returns tensors that the
backward program never reads, and several copies of others. Each result of an XLA program takes real
memory, in every layer, until the backward pass reaches it. This module saves each needed tensor
once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

# These operations return the same numbers as their input, at most in another shape.
_VIEW_OPERATIONS = ("Identity", "IdentityN", "Reshape", "StopGradient")


class _Capture(NamedTuple):
    """A tensor of the forward pass that the gradient reads, and where to get it later.

    It is either a `constant`, or has a `position` among the tensors that the backward program gets.
    """

    spec: tf.TensorSpec
    constant: Any = None
    position: int = -1

    def value(self, available: list[tf.Tensor]) -> tf.Tensor:
        if self.constant is not None:
            return tf.constant(self.constant, self.spec.dtype)
        return tf.reshape(available[self.position], self.spec.shape)


class CompiledWithGradient:
    """Wraps `function(inputs, *others)`, which returns one tensor.

    `inputs` is a nest of tensors, which get gradients. `others` get none. The function is traced
    once, so every call must have the same shapes. With `xla`, each pass is one XLA program. With
    `recompute`, nothing is saved, and the backward pass runs the function again.
    """

    def __init__(
        self, function: Callable[..., tf.Tensor], *, xla: bool, recompute: bool = False
    ) -> None:
        self._function = function
        self._recompute = recompute
        # An inlined graph would be optimized again for every layer, which takes seconds.
        options = {"jit_compile": True} if xla else {"experimental_attributes": {"_noinline": True}}
        self._forward_program = tf.function(self._forward, autograph=False, **options)
        self._backward_program = tf.function(self._backward, autograph=False, **options)
        # Tracing the forward pass sets these two.
        self._traced_gradient: Any = None
        self._captures: list[_Capture] = []

    def __call__(self, inputs: Any, *others: Any) -> tf.Tensor:
        others = _detached(others)

        @tf.custom_gradient
        def run(*flat_inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            detached = _detached(tf.nest.pack_sequence_as(inputs, flat_inputs))
            output, saved = self._forward_program(detached, others)

            def gradient(upstream: tf.Tensor) -> Any:
                return self._backward_program(upstream, detached, others, output, saved)

            return output, gradient

        return run(*tf.nest.flatten(inputs))

    def _run_under_tape(
        self, inputs: Any, others: Any
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], Any]]:
        """Returns the output, and a function from the output's gradient to those of the inputs."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            output = self._function(inputs, *others)
        return output, lambda upstream: tape.gradient(output, tf.nest.flatten(inputs), upstream)

    def _forward(self, inputs: Any, others: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the output, and the intermediate tensors that the backward pass needs."""
        output, gradient = self._run_under_tape(inputs, others)
        if self._recompute:
            return output, []

        # Traced as a function of its own, the gradient captures exactly the tensors that it reads.
        self._traced_gradient = tf.function(gradient, autograph=False).get_concrete_function(output)

        # The backward program gets the arguments and the output anyway. Other tensors are saved.
        available = [tensor.ref() for tensor in _tensors_in([inputs, others, _unviewed(output)])]
        first_saved = len(available)
        self._captures = []
        for tensor in self._traced_gradient.captured_inputs:
            spec = tf.TensorSpec(tensor.shape, tensor.dtype)
            constant = tf.get_static_value(tensor)
            if constant is not None:
                self._captures.append(_Capture(spec, constant=constant))
                continue
            original = _unviewed(tensor).ref()
            if original not in available:
                available.append(original)
            self._captures.append(_Capture(spec, position=available.index(original)))
        return output, [reference.deref() for reference in available[first_saved:]]

    def _backward(
        self,
        upstream: tf.Tensor,
        inputs: Any,
        others: Any,
        output: tf.Tensor,
        saved: list[tf.Tensor],
    ) -> Any:
        """Returns the gradients of the flattened `inputs`."""
        if self._recompute:
            _, gradient = self._run_under_tape(inputs, others)
            return gradient(upstream)

        # The traced gradient refers to tensors of the forward program. Give it this program's.
        available = _tensors_in([inputs, others, output, saved])
        values = [capture.value(available) for capture in self._captures]
        self._traced_gradient.set_external_captures(values)
        return self._traced_gradient(upstream)


def _tensors_in(nest: Any) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest) if tf.is_tensor(leaf)]


def _detached(nest: Any) -> Any:
    """Hides a nest's tensors from any outer tape, which would otherwise derive a gradient too."""
    return tf.nest.map_structure(lambda x: tf.stop_gradient(x) if tf.is_tensor(x) else x, nest)


def _unviewed(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor that `tensor` is only a view of, so that two views are saved as one."""
    while tensor.op.type in _VIEW_OPERATIONS:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor

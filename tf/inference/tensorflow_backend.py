"""TensorFlow as a runtime: compiled functions on the ring cache, for segments and single tokens."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ..model import TransformerXL
from ..nn.kernels import compiled
from ..nn.transfer import to_device
from ..nn.weights import LayerWeights
from ..system.startup import device_name
from .kv_cache import CachedModel
from .runner import PADDING, Clusters, Layout, Runner, Runtime, padded

_FEW_LAYERS = 6  # Up to here a whole step compiles quickly, and Python's share of it is large.


class TensorFlowRuntime(Runtime):
    memory_errors = (MemoryError, tf.errors.ResourceExhaustedError)

    def __init__(self, model: TransformerXL) -> None:
        self.model, self.config = model, model.config
        self.description = f"{device_name()}, {model.execution.describe(inference=True)}"
        softmax, dtype = model.softmax, model.execution.dtype
        self.is_amp = dtype != "float32"
        rows, labels = tf.TensorSpec((None, self.config.d_model)), tf.TensorSpec((None,), tf.int32)
        self._losses = _function(lambda x, y: softmax.losses(tf.cast(x, dtype), y), rows, labels)
        self._clusters = [
            _function(lambda x, own=own: own.log_probs(tf.cast(x, dtype)), rows)
            for own in softmax.clusters
        ]

    def runner(self, layout: Layout) -> Runner:
        return _RingRunner(self, layout)

    def cluster(self, number: int, hidden: np.ndarray) -> np.ndarray:
        return np.asarray(self._clusters[number](hidden))

    def losses(self, hidden: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray(self._losses(hidden, labels))


class _RingRunner(Runner):
    def __init__(self, runtime: TensorFlowRuntime, layout: Layout) -> None:
        super().__init__(runtime, layout)
        streams, context, hide_empty, longest = layout
        self._model = model = runtime.model
        self._cache = CachedModel(model, streams, context, hide_empty=hide_empty, longest=longest)
        self._segment_output = _function(lambda x: tf.cast(self._cache(to_device(x)), tf.float32))
        self._segment_losses = _function(self._losses_on_device)
        if model.execution.xla:
            self.segments_at_once = 1

    def advance(self, ids: np.ndarray) -> np.ndarray:
        return self._segment(self._segment_output, ids)

    def snapshot(self) -> Any:
        return self._cache.snapshot()

    def restore(self, state: Any = None) -> None:
        if not self._model.execution.frozen:  # Training may have moved the weights.
            self._cache.refresh_positions()
        self._cache.reset() if state is None else self._cache.restore(state)

    def losses(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if self._model.execution.xla:  # The output stays on the device.
            return self._segment(self._segment_losses, ids, labels)[..., 0]
        return super().losses(ids, labels)

    def step(self, ids: np.ndarray) -> Clusters:
        step, *tails = self._stepping
        hidden, head = step(tf.constant(ids[:, None], tf.int32))
        return functools.cache(lambda i: (tails[i - 1](hidden) if i else head).numpy())

    def prefill(self, ids: np.ndarray) -> None:
        if ids.shape[1] >= self.layout.context.tgt_len:
            self.read(ids)
        else:  # Sooner than compiling for segments.
            for column in ids.T:
                self.step(column)

    def _segment(self, function: Any, *arrays: np.ndarray) -> np.ndarray:
        (streams, length), whole = arrays[0].shape, self.layout.context.tgt_len
        found: np.ndarray = function(*(padded(array, whole) for array in arrays)).numpy()
        return found.reshape(streams, whole, -1)[:, :length]

    def _losses_on_device(self, ids: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        softmax = self._model.softmax
        ids, routes = to_device([ids, softmax.route(labels)])
        return softmax.routed_losses(self._cache(ids), routes)

    @functools.cached_property
    def _stepping(self) -> list[Callable[[tf.Tensor], Any]]:
        """A step with the softmax's head, and then each tail, as concrete functions."""
        model, streams, execution = self._model, self.layout.streams, self._model.execution
        ids = tf.TensorSpec((streams, 1), tf.int32)
        at_once = execution.xla_inference and model.config.n_layer <= _FEW_LAYERS
        whole = compiled(self._output_and_head) if at_once else self._output_and_head

        def read_token(ids: tf.Tensor) -> list[tf.Tensor]:
            if execution.xla:  # On a GPU, fewer than 8 rows take more launches than 8 do.
                length = min(math.ceil(8 / streams), self.layout.context.tgt_len)
                with tf.device("CPU"):
                    ids = tf.pad(ids, [[0, 0], [0, length - 1]], constant_values=PADDING)
            return whole(to_device(ids), model.working.layers())

        step = _function(read_token)
        if at_once and execution.frozen and not execution.xla:
            layers = model.working.layers()  # Taken apart once, they need no graph around XLA's.
            step = compiled(lambda ids: self._output_and_head(tf.cast(ids, tf.int64), layers))
        hidden = tf.zeros((streams, model.config.d_model), execution.dtype)
        tails = [
            _function(tail.log_probs).get_concrete_function(hidden)
            for tail in model.softmax.clusters[1:]
        ]
        for tail in tails:
            tail(hidden)  # Now, so that no pause falls in the middle of a text.
        return [step.get_concrete_function(ids), *tails]

    def _output_and_head(self, ids: tf.Tensor, layers: list[LayerWeights]) -> list[tf.Tensor]:
        def first_and_head(hidden: tf.Tensor) -> list[tf.Tensor]:
            head = self._model.softmax.clusters[0].log_probs(hidden)
            return [hidden[:: ids.shape[1]], head[:: ids.shape[1]]]

        finish = compiled(first_and_head) if self._model.execution.xla else first_and_head
        return finish(self._cache(ids, layers))


def _function(function: Callable[..., Any], *signature: tf.TensorSpec) -> Any:
    return tf.function(function, signature or None, autograph=False)

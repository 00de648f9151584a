"""Inference in TensorFlow: compiled functions that read a segment, or decode one token."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ..model import TransformerXL
from ..nn.fused_ops import xla_function
from ..nn.padding import PADDING, padded
from ..nn.transfer import to_device
from ..nn.weights import LayerWeights
from ..system.startup import device_name
from .kv_cache import KVCache, SegmentStates
from .runner import InferenceBackend, LazyClusters, Runner, RunnerConfig

# Up to this depth, decoding a token is one XLA program. That compiles quickly for a small model,
# and saves most of its time, which would go into calling each layer.
_MOST_LAYERS_IN_ONE_PROGRAM = 6
_FEWEST_GPU_ROWS = 8  # On a GPU, a product of fewer rows takes more launches.

graph_function = functools.partial(tf.function, autograph=False)


class TensorFlowBackend(InferenceBackend):
    """Runs a `TransformerXL`. If training changes its weights, call each runner's `restore`."""

    memory_errors = (MemoryError, tf.errors.ResourceExhaustedError)

    def __init__(self, model: TransformerXL) -> None:
        self.model = model
        self.config = model.config
        self.description = f"{device_name()}, {model.execution.describe_inference()}"
        self.is_amp = model.execution.dtype != "float32"

        rows = tf.TensorSpec((None, self.config.d_output))
        labels = tf.TensorSpec((None,), tf.int32)
        self._losses = graph_function(model.losses, [rows, labels])
        self._clusters = [
            graph_function(functools.partial(model.output_layer.cluster_log_probs, cluster), [rows])
            for cluster in range(len(model.softmax.clusters))
        ]

    def runner(self, config: RunnerConfig) -> Runner:
        return TensorFlowRunner(self, config)

    @functools.cached_property
    def for_decoding(self) -> InferenceBackend:
        """On a CPU, a float32 copy of a 16-bit model. See `Execution.for_decoding`."""
        execution = self.model.execution.for_decoding()
        if execution == self.model.execution:
            return self
        weights = self.model.weights
        copy = TransformerXL(self.config, lambda name, _: weights.to_numpy(name), execution)
        return TensorFlowBackend(copy)

    def cluster_log_probs(self, cluster: int, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(self._clusters[cluster](outputs))

    def losses(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray(self._losses(outputs, labels))


class TensorFlowRunner(Runner):
    """Each of its functions is compiled for its one shape, when it is first called."""

    def __init__(self, backend: TensorFlowBackend, config: RunnerConfig) -> None:
        super().__init__(backend, config)
        self._model = backend.model
        self._cache = KVCache(backend.model, config)
        self._segment_output = graph_function(self._output_of_segment)
        self._segment_losses = graph_function(self._losses_of_segment)
        # Computing the losses with each segment keeps the outputs on a GPU, and spares a match
        # model from building its wide outputs at all.
        self._has_fused_losses = backend.model.execution.xla or bool(backend.config.match_window)
        if self._has_fused_losses:
            self.segments_at_once = 1

    def read_segment(self, ids: np.ndarray) -> np.ndarray:
        return self._run_padded(self._segment_output, ids)

    def snapshot(self) -> Any:
        return self._cache.snapshot()

    def restore(self, snapshot: Any = None) -> None:
        """See `Runner.restore`. This also takes account of weights that training has changed."""
        if not self._model.execution.inference_only:
            self._cache.refresh_positions()
        if snapshot is None:
            self._cache.reset()
        else:
            self._cache.restore(snapshot)

    def losses(self, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if self._has_fused_losses:
            return self._run_padded(self._segment_losses, ids, labels)[..., 0]
        return super().losses(ids, labels)

    def prefill(self, ids: np.ndarray) -> None:
        if ids.shape[1] >= self.config.context.tgt_len:
            self.read(ids)
            return
        # Decoding a short prompt token by token is faster than compiling for segments.
        for column in ids.T:
            self.decode(column)

    def decode(self, ids: np.ndarray) -> LazyClusters:
        return self._decoder(ids)

    @functools.cached_property
    def _decoder(self) -> "TokenDecoder":
        return TokenDecoder(self._model, self._cache, self.config)

    def _run_padded(self, function: Callable[..., tf.Tensor], *arrays: np.ndarray) -> np.ndarray:
        """Calls `function` on arrays [B, T] padded to `tgt_len`, and returns [B, T, any]."""
        batch_size, length = arrays[0].shape
        tgt_len = self.config.context.tgt_len
        result: np.ndarray = function(*(padded(array, tgt_len) for array in arrays)).numpy()
        return result.reshape(batch_size, tgt_len, -1)[:, :length]

    def _output_of_segment(self, ids: tf.Tensor) -> tf.Tensor:
        hidden, matches = self._cache(to_device(ids))
        return tf.cast(self._model.output_layer.outputs(hidden, matches), tf.float32)

    def _losses_of_segment(self, ids: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        routes = self._model.softmax.blocks.route(labels)
        ids, labels, routes = to_device([ids, labels, routes])
        hidden, matches = self._cache(ids)
        return self._model.output_layer.segment_losses(hidden, matches, labels, routes)


class TokenDecoder:
    """Reads one token of each text into a KV cache, and computes the softmax's head with it.

    A tail of the softmax is computed only if sampling asks for it.
    """

    def __init__(self, model: TransformerXL, cache: KVCache, config: RunnerConfig) -> None:
        self._model = model
        self._cache = cache
        self._config = config
        ids = tf.TensorSpec((config.batch_size, 1), tf.int32)
        self._read_token = self._token_function().get_concrete_function(ids)

        spec, _ = self._read_token.structured_outputs
        outputs = tf.zeros(spec.shape, spec.dtype)
        self._tails = []
        for cluster in range(1, len(model.softmax.clusters)):
            log_probs = functools.partial(model.output_layer.cluster_log_probs, cluster)
            self._tails.append(graph_function(log_probs).get_concrete_function(outputs))
            self._tails[-1](outputs)  # The first call is slow. It should not fall within a text.

    def __call__(self, ids: np.ndarray) -> LazyClusters:
        outputs, head_log_probs = self._read_token(tf.constant(ids[:, None], tf.int32))

        @functools.cache
        def log_probs(cluster: int) -> np.ndarray:
            tensor = self._tails[cluster - 1](outputs) if cluster else head_log_probs
            return np.asarray(tensor.numpy())

        return log_probs

    def _token_function(self) -> Any:
        """Returns a tf.function from ids [B, 1] to the outputs and the head's distribution."""
        execution = self._model.execution
        is_small = self._model.config.n_layer <= _MOST_LAYERS_IN_ONE_PROGRAM
        is_one_program = execution.xla_inference and is_small
        if is_one_program and execution.inference_only and not execution.xla:
            # The weights never change, so they are sliced once, and XLA needs no graph around it.
            layers = self._model.compute_weights.layers()
            return xla_function(lambda ids: self._forward(tf.cast(ids, tf.int64), layers))

        forward = xla_function(self._forward) if is_one_program else self._forward

        def read_token(ids: tf.Tensor) -> list[tf.Tensor]:
            if execution.xla:
                ids = self._padded_for_gpu(ids)
            return list(forward(to_device(ids), self._model.compute_weights.layers()))

        return graph_function(read_token)

    def _padded_for_gpu(self, ids: tf.Tensor) -> tf.Tensor:
        length = math.ceil(_FEWEST_GPU_ROWS / self._config.batch_size)
        length = min(length, self._config.context.tgt_len)
        with tf.device("CPU"):
            return tf.pad(ids, [[0, 0], [0, length - 1]], constant_values=PADDING)

    def _forward(self, ids: tf.Tensor, layers: list[LayerWeights]) -> list[tf.Tensor]:
        length = ids.shape[1]  # Only each text's first position is not padding.

        def finish(states: SegmentStates) -> list[tf.Tensor]:
            outputs = self._model.output_layer.outputs(*states)
            head_log_probs = self._model.output_layer.cluster_log_probs(0, outputs)
            return [outputs[::length], head_log_probs[::length]]

        states = self._cache(ids, layers)
        return list(xla_function(finish)(states) if self._model.execution.xla else finish(states))

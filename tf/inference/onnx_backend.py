"""Inference in ONNX Runtime, on a folder that `export --format=onnx` wrote. It needs no TensorFlow.

convert/onnx_graphs.py describes the graphs. They keep no state, so the KV cache is kept here.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checkpoints import onnx_folder
from ..config.model_options import ModelConfig
from ..nn.padding import PADDING
from ..system.host import usable_cores
from .runner import InferenceBackend, Runner, RunnerConfig

_HIDDEN = -1  # As a distance, this hides a key from a query.


class OnnxBackend(InferenceBackend):
    """Runs an export's graphs on the CPU."""

    max_logits = 2**22  # Each graph holds on to the memory of its largest call.

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        onnx_folder.require("onnxruntime")
        self.config = config
        self._folder = folder.absolute()
        self.description = f"CPU, {onnx_folder.verify(folder, config)}"
        # A graph is loaded when it is first needed, which for a tail of the softmax may be never.
        self.session = functools.cache(self._load_session)
        self.positions = functools.lru_cache(4)(self._project_positions)

    def runner(self, config: RunnerConfig) -> Runner:
        return OnnxRunner(self, config)

    def cluster_log_probs(self, cluster: int, outputs: np.ndarray) -> np.ndarray:
        [log_probs] = self.session(f"cluster_{cluster}").run(None, {"hidden": outputs})
        return np.asarray(log_probs)

    def _project_positions(self, max_distance: int) -> dict[str, np.ndarray]:
        """Returns each layer's positions, by their names as inputs of the `read` graph."""
        distances = np.arange(max_distance + 1, dtype=np.int32)
        by_layer = self._load_session("positions").run(None, {"distances": distances})
        return {f"positions.{layer}": positions for layer, positions in enumerate(by_layer)}

    def _load_session(self, graph: str) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()  # Its own count ignores a container's limit.
        # Each graph has its own threads, which must not spin while another graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = graph == "read"  # A cluster's rows differ from call to call.
        path = self._folder / f"{graph}.onnx"
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class OnnxSnapshot(NamedTuple):
    """An `OnnxRunner`'s state."""

    cache: np.ndarray
    recent_ids: np.ndarray
    tokens_read: int


class OnnxRunner(Runner):
    """Its KV cache is [2·n_layer, N, B, slots, H], with token t in slot t mod `mem_len`.

    Slots are added as the text grows. Until then the graph takes them for zeros, at no cost.
    """

    _cache: np.ndarray
    _recent_ids: np.ndarray  # [B, ids_before]
    _tokens_read: int

    def __init__(self, backend: OnnxBackend, config: RunnerConfig) -> None:
        super().__init__(backend, config)
        context = config.context
        max_distance = context.mem_len
        if not context.same_length:
            max_distance += context.tgt_len - 1
        if context.clamp_len > 0:
            max_distance = min(max_distance, context.clamp_len)
        self._session = backend.session("read")
        self._positions = backend.positions(max_distance)
        layers = range(backend.config.n_layer)
        self._cache_names = [f"{kind}.{layer}" for layer in layers for kind in ("keys", "values")]
        self._output_names = ["hidden", *(f"new_{name}" for name in self._cache_names)]
        self.restore()

    def read_segment(self, ids: np.ndarray) -> np.ndarray:
        length = ids.shape[1]
        with_recent_ids = np.concatenate([self._recent_ids, ids], axis=1, dtype=np.int32)
        inputs = {"ids": with_recent_ids, "distances": self._distances(length), **self._positions}
        inputs.update(zip(self._cache_names, self._cache, strict=True))
        hidden, *keys_and_values = self._session.run(self._output_names, inputs)
        self._write_to_cache(keys_and_values, length)
        self._recent_ids = with_recent_ids[:, length:]
        return np.asarray(hidden).reshape(*ids.shape, -1)

    def snapshot(self) -> Any:
        return OnnxSnapshot(self._cache.copy(), self._recent_ids, self._tokens_read)

    def restore(self, snapshot: Any = None) -> None:
        snapshot = snapshot or self._start_of_a_text()
        copies = self.config.batch_size // len(snapshot.recent_ids)
        self._cache = np.repeat(snapshot.cache, copies, axis=2)
        self._recent_ids = np.repeat(snapshot.recent_ids, copies, axis=0)
        self._tokens_read = snapshot.tokens_read

    def _start_of_a_text(self) -> OnnxSnapshot:
        model = self.backend.config
        no_slots = np.zeros((len(self._cache_names), model.n_head, 1, 0, model.d_head), np.float32)
        return OnnxSnapshot(no_slots, np.full((1, model.ids_before), PADDING), tokens_read=0)

    def _distances(self, length: int) -> np.ndarray:
        """Returns [T, K]: how far each key lies before each of the next `length` tokens.

        The keys are the stored slots, then the new tokens, then the slots that are still zeros.
        """
        context = self.config.context
        stored_slots = self._cache.shape[3]
        slots = np.arange(stored_slots if self.config.hide_empty else context.mem_len)
        ages = (self._tokens_read - 1 - slots) % max(context.mem_len, 1) + 1
        queries = np.arange(length)
        key_ages = np.concatenate([ages[:stored_slots], -queries, ages[stored_slots:]])
        distances = queries[:, None] + key_ages

        # This is `attention_mask` of model.py. A later token already has a negative distance.
        farthest = np.full(length, context.mem_len)
        if not context.same_length:
            farthest += queries
        if self.config.hide_empty:
            farthest = np.minimum(farthest, self._tokens_read + queries)
        return np.where(distances <= farthest[:, None], distances, _HIDDEN).astype(np.int32)

    def _write_to_cache(self, keys_and_values: list[np.ndarray], length: int) -> None:
        self._tokens_read += length
        mem_len = self.config.context.mem_len
        stored_slots = self._cache.shape[3]
        if stored_slots < min(self._tokens_read, mem_len):  # Doubling keeps the copies rare.
            slots = min(max(self._tokens_read, 2 * stored_slots), mem_len)
            padding = [(0, 0), (0, 0), (0, 0), (0, slots - stored_slots), (0, 0)]
            self._cache = np.pad(self._cache, padding)

        kept_tokens = min(length, mem_len)
        if kept_tokens:
            new_slots = np.arange(self._tokens_read - kept_tokens, self._tokens_read) % mem_len
            for buffer, new in zip(self._cache, keys_and_values, strict=True):
                buffer[:, :, new_slots] = new[:, :, -kept_tokens:]

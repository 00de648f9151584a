"""ONNX Runtime as a runtime, on a folder that `export --format=onnx` wrote. No TensorFlow here."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints import onnx_folder
from ..config.model_options import ModelConfig
from .runner import PADDING, Layout, Runner, Runtime


class OnnxRuntime(Runtime):
    max_logits = 2**22  # Each graph keeps the memory of its largest call.

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        onnx_folder.require("onnxruntime")
        self.config, self._folder = config, folder.absolute()
        self.description = f"CPU, {onnx_folder.verify(folder, config)}"
        # A graph is loaded when it is first needed, which for a tail may be never.
        self.graph = functools.cache(self._load)
        self.positions = functools.lru_cache(4)(self._positions)

    def runner(self, layout: Layout) -> Runner:
        return _RingRunner(self, layout)

    def cluster(self, number: int, hidden: np.ndarray) -> np.ndarray:
        return np.asarray(self.graph(f"cluster_{number}").run(None, {"hidden": hidden})[0])

    def _positions(self, farthest: int) -> dict[str, np.ndarray]:
        distances = np.arange(farthest + 1, dtype=np.int32)
        found = self._load("positions").run(None, {"distances": distances})
        return {f"positions.{i}": layer for i, layer in enumerate(found)}

    def _load(self, name: str) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if hasattr(os, "sched_getaffinity"):  # Its own choice ignores which cores it may use.
            options.intra_op_num_threads = len(os.sched_getaffinity(0))
        # Each graph has its own threads, which must not spin while another graph runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = name == "read"  # A cluster's rows differ from call to call.
        path = self._folder / f"{name}.onnx"
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class _RingRunner(Runner):
    """Token t's keys and values lie in slot t mod mem_len, of [2·n_layer, N, B, slots, H].

    Slots are added as the text grows. Until then the graph takes them for zeros, at no cost.
    """

    _seen: int
    _last_ids: np.ndarray

    def __init__(self, runtime: OnnxRuntime, layout: Layout) -> None:
        super().__init__(runtime, layout)
        context, layers = layout.context, range(runtime.config.n_layer)
        farthest = context.mem_len + (0 if context.same_length else context.tgt_len - 1)
        farthest = min(farthest, context.clamp_len) if context.clamp_len > 0 else farthest
        self._graph, self._positions = runtime.graph("read"), runtime.positions(farthest)
        self._names = [f"{kind}.{i}" for i in layers for kind in ("keys", "values")]
        self._results = ["hidden", *(f"new_{name}" for name in self._names)]
        self.restore()

    def advance(self, ids: np.ndarray) -> np.ndarray:
        text = np.concatenate([self._last_ids, ids], 1, dtype=np.int32)
        given = {"ids": text, "distances": self._distances(ids.shape[1])}
        given |= self._positions | dict(zip(self._names, self._ring, strict=True))
        hidden, *new = self._graph.run(self._results, given)
        self._remember(new, ids.shape[1])
        self._last_ids = text[:, ids.shape[1] :]
        return np.asarray(hidden).reshape(*ids.shape, -1)

    def snapshot(self) -> Any:
        return self._ring.copy(), self._last_ids, self._seen

    def restore(self, state: Any = None) -> None:
        config = self.runtime.config
        empty = np.zeros((len(self._names), config.n_head, 1, 0, config.d_head), np.float32)
        ring, last_ids, self._seen = state or (empty, np.full((1, config.ids_before), PADDING), 0)
        copies = self.layout.streams // len(last_ids)
        self._ring, self._last_ids = np.repeat(ring, copies, 2), np.repeat(last_ids, copies, 0)

    def _distances(self, length: int) -> np.ndarray:
        """[T, K], and -1 where a key is hidden: the slots, the new ids, and the slots to come."""
        context, stored = self.layout.context, self._ring.shape[3]
        slots = np.arange(stored if self.layout.hide_empty else context.mem_len)
        ages, query = (self._seen - 1 - slots) % max(context.mem_len, 1) + 1, np.arange(length)
        distances = query[:, None] + np.concatenate([ages[:stored], -query, ages[stored:]])
        reach = context.mem_len + query * (not context.same_length)
        if self.layout.hide_empty:
            reach = np.minimum(reach, self._seen + query)
        return np.where(distances <= reach[:, None], distances, -1).astype(np.int32)

    def _remember(self, new: list[np.ndarray], length: int) -> None:
        self._seen += length
        mem_len, stored = self.layout.context.mem_len, self._ring.shape[3]
        if stored < min(self._seen, mem_len):
            slots = min(max(self._seen, 2 * stored), mem_len)
            self._ring = np.pad(self._ring, [(0, 0)] * 3 + [(0, slots - stored), (0, 0)])
        if kept := min(length, mem_len):
            places = np.arange(self._seen - kept, self._seen) % mem_len
            for ring, part in zip(self._ring, new, strict=True):
                ring[:, :, places] = part[:, :, -kept:]

"""Whether a run fits into the memory and onto the disk, and what to change if it does not."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator

import tensorflow as tf

from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import RunSettings
from ..config.model_options import ModelConfig
from ..config.training_options import divisors
from ..distributed.cluster import placement
from ..nn import memory_estimate
from ..system import startup
from ..system.console import log
from ..system.errors import UserError
from ..system.host import available_host_memory
from .step import Progress

_PROCESS = (
    0.3 * memory_estimate.GB
)  # Graphs and compiled kernels, beyond what the import has taken.


@dataclasses.dataclass(frozen=True)
class Room:
    """What one of `ranks` ranks needs, whose activations take `itemsize` bytes a number."""

    model: ModelConfig
    settings: RunSettings
    ranks: int = 1
    itemsize: int = 4
    shares: int = 0

    def tensor_bytes(self, batch_chunk: int = 0, *, recompute: bool = False) -> float:
        model, settings, train = self.model, self.settings, self.settings.train
        streams = train.train_batch_size // (batch_chunk or train.batch_chunk) // self.ranks
        # Weights, gradients, two moments, the all-reduce's result, and a copy in 16 bits.
        copies = 3 + max(1, self.shares) + (self.ranks > 1) + (self.itemsize == 2) / 2
        need = memory_estimate.weight_bytes(model, copies=copies)
        need += memory_estimate.training_bytes(
            *(model, settings.context, streams, self.itemsize),
            attention_dropout=bool(settings.dropout.dropatt),
            recompute=recompute or train.recompute,
        )
        if train.eval_interval:
            rows = -(-settings.evaluation.eval_batch_size // self.ranks)
            need += memory_estimate.inference_bytes(
                model, settings.evaluation_context, rows, self.itemsize
            )
        return need

    def require(self, progress: Progress) -> None:
        need = self.tensor_bytes() + (0 if startup.has_gpu() else _PROCESS)
        log.info("Estimated memory: %.1f GB for each rank", need / memory_estimate.GB)
        if self.settings.train.memory_check:
            if not startup.has_gpu():
                free = available_host_memory() / placement().local_size
                advice = f"{self._advice(free)} --nomemory_check tries anyway."
                memory_estimate.require_memory(
                    need, "Each rank" if self.ranks > 1 else "This run", advice, free
                )
            self._require_disk(progress)

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.ResourceExhaustedError, MemoryError):
            # What it had taken when it failed is the best figure there is for what it can hold.
            peak = startup.has_gpu() and tf.config.experimental.get_memory_info("GPU:0")["peak"]
            room = min(peak or available_host_memory(), self.tensor_bytes() + _PROCESS)
            raise UserError(f"The run is out of memory. {self._advice(room)}") from None

    def _advice(self, capacity: float) -> str:
        """What to change for the run to fit into `capacity` bytes with room to spare."""
        train = self.settings.train
        for recompute in (train.recompute, True):
            for chunk in divisors(train.train_batch_size // self.ranks):
                smaller = chunk > train.batch_chunk or recompute != train.recompute
                need = self.tensor_bytes(chunk, recompute=recompute) + _PROCESS
                if smaller and need <= 0.8 * capacity:
                    flag = " --recompute" if recompute != train.recompute else ""
                    return f"Use --batch_chunk={chunk}{flag}."
        return "No --batch_chunk makes it fit: use a smaller model or a shorter context."

    def _require_disk(self, progress: Progress) -> None:
        model, train, folder = self.model, self.settings.train, ModelFolder(self.settings.model_dir)
        remembered = (
            model.n_layer * train.micro_batch_size * self.settings.context.mem_len * model.d_model
        )
        size = int(memory_estimate.weight_bytes(model, copies=3)) + 4 * remembered
        saves = -(
            (progress.step - progress.train_steps) // (train.save_steps or progress.train_steps)
        )
        # A checkpoint is written before the oldest is deleted.
        room = train.keep_checkpoints + 1 - (len(folder.checkpoints()) if progress.step else 0)
        count, free = max(1, min(saves, room)), shutil.disk_usage(folder.path).free
        if count * size > free:
            fewer = f"use --keep_checkpoints={free // size - 1}, " if free >= 2 * size else ""
            raise UserError(
                f"No space in {folder.path} for {count} checkpoints of {size / 1e6:,.1f} MB:"
                f" {free / 1e6:,.1f} MB are free. Free some, {fewer}or choose another --model_dir."
            )

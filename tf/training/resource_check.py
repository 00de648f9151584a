"""Checks that a run fits into memory and onto the disk, and says what to change if it does not."""

import contextlib
import dataclasses
import math
import shutil
from collections.abc import Iterator

import tensorflow as tf

from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import RunSettings
from ..config.model_options import ContextConfig, ModelConfig
from ..config.training_options import TrainConfig, divisors
from ..distributed.cluster import placement
from ..nn import memory_estimate
from ..nn.memory_estimate import GB
from ..system import startup
from ..system.console import log
from ..system.errors import UserError
from ..system.host import available_host_memory, reserve_host_memory
from .step import Progress

_PROCESS_BYTES = 0.3 * GB  # Graphs and compiled kernels, beyond what importing TensorFlow took.
_ADVISED_FRACTION = 0.8  # Advice leaves some memory to spare, because the estimate is rough.
_FLOAT32_BYTES = 4
_OPTIMIZER_MOMENTS = 2  # As LAMB and Adam have.


@dataclasses.dataclass(frozen=True)
class MemoryNeed:
    """Estimates the memory that one rank needs for training."""

    model: ModelConfig
    train: TrainConfig
    context: ContextConfig
    validation_context: ContextConfig
    validation_batch_size: int  # Over all ranks.
    attention_dropout: bool
    ranks: int = 1
    itemsize: int = _FLOAT32_BYTES  # Of one activation.
    cpu_workers: int = 0

    @classmethod
    def of(cls, model: ModelConfig, settings: RunSettings, **others: int) -> "MemoryNeed":
        """Returns the need of a run. `others` are `ranks`, `itemsize` and `cpu_workers`."""
        return cls(
            model,
            settings.train,
            settings.context,
            settings.evaluation_context,
            validation_batch_size=settings.evaluation.eval_batch_size,
            attention_dropout=settings.dropout.dropatt > 0,
            **others,
        )

    def tensor_bytes(self) -> float:
        """Returns the peak size of all tensors."""
        activations = memory_estimate.training_bytes(
            self.model,
            self.context,
            self.train.micro_batch_size // self.ranks,
            self.itemsize,
            attention_dropout=self.attention_dropout,
            recompute=self.train.recompute,
        )
        peak = activations + self._ngram_bytes()
        if self.train.eval_interval:  # The validation's KV cache stays while the run trains.
            peak += self._validation_bytes()
        elif self.train.final_validation:
            peak = max(peak, self._validation_bytes())
        return self._model_bytes() + peak

    def _model_bytes(self) -> float:
        copies = 1.0 + _OPTIMIZER_MOMENTS
        copies += max(1, self.cpu_workers)  # The gradients, which each CPU worker has of its own.
        if self.ranks > 1:
            copies += 1  # The result of the all-reduce.
        if self.itemsize < _FLOAT32_BYTES:
            copies += 0.5  # The 16-bit copy.
        return memory_estimate.weight_bytes(self.model, copies=copies)

    def _ngram_bytes(self) -> float:
        """Returns the size of one step's n-gram gradients: this rank's, and those of all ranks."""
        if not self.model.ngram_rows:
            return 0
        tokens = self.train.train_batch_size * self.context.tgt_len
        gathered = tokens * (self.model.ngram_order - 1) * self.model.d_model * _FLOAT32_BYTES
        return gathered + gathered / self.ranks

    def _validation_bytes(self) -> float:
        batch_size = math.ceil(self.validation_batch_size / self.ranks)
        return memory_estimate.inference_bytes(
            self.model, self.validation_context, batch_size, self.itemsize
        )

    def advice(self, capacity: float) -> str:
        """Returns a sentence on the smallest change that makes the run fit into `capacity`."""
        for train in self._leaner_configs():
            needed = dataclasses.replace(self, train=train).tensor_bytes() + _PROCESS_BYTES
            if needed <= _ADVISED_FRACTION * capacity:
                added_flag = " --recompute" if train.recompute != self.train.recompute else ""
                return f"Use --batch_chunk={train.batch_chunk}{added_flag}."
        return "No --batch_chunk makes it fit: use a smaller model or a shorter context."

    def _leaner_configs(self) -> Iterator[TrainConfig]:
        """Yields more and more micro-batches, and then the same with --recompute."""
        counts = divisors(self.train.train_batch_size // self.ranks)
        for count in counts:
            if count > self.train.batch_chunk:
                yield dataclasses.replace(self.train, batch_chunk=count)
        if not self.train.recompute:
            for count in counts:
                yield dataclasses.replace(self.train, batch_chunk=count, recompute=True)


def require_memory(need: MemoryNeed) -> None:
    """Logs the estimate, and refuses a run that cannot fit into the host's memory.

    A run on a GPU is never refused, because a GPU fails with an error that can be explained.
    """
    on_gpu = startup.has_gpu()
    needed = need.tensor_bytes() + (0 if on_gpu else _PROCESS_BYTES)
    log.debug("Estimated memory: %.1f GB for each rank", needed / GB)
    if need.train.memory_check and not on_gpu:
        free = available_host_memory() / placement().local_size
        job = "Each rank" if need.ranks > 1 else "This run"
        advice = f"{need.advice(free)} --nomemory_check tries anyway."
        memory_estimate.require_memory(needed, job, advice, free)


@contextlib.contextmanager
def using_memory(need: MemoryNeed) -> Iterator[None]:
    """Prepares the host's allocator for a run, and turns an out-of-memory error into advice."""
    if not startup.has_gpu():
        reserve_host_memory(need.tensor_bytes())
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        # What a GPU held when it failed is the best figure that there is for its capacity.
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if startup.has_gpu() else 0
        capacity = min(peak or available_host_memory(), need.tensor_bytes() + _PROCESS_BYTES)
        raise UserError(f"The run is out of memory. {need.advice(capacity)}") from None


def require_disk(need: MemoryNeed, folder: ModelFolder, progress: Progress) -> None:
    """Refuses a run whose remaining checkpoints would not fit on the disk."""
    model = need.model
    train = need.train
    if not train.memory_check:
        return
    # A checkpoint holds the weights, the optimizer's moments, and each layer's memory.
    memory_size = model.n_layer * train.micro_batch_size * need.context.mem_len * model.d_model
    size = int(memory_estimate.weight_bytes(model, copies=1 + _OPTIMIZER_MOMENTS))
    size += _FLOAT32_BYTES * memory_size

    steps_left = progress.train_steps - progress.step
    saves_left = math.ceil(steps_left / (train.save_steps or progress.train_steps))
    most_at_once = train.keep_checkpoints + 1  # The oldest is deleted after the newest is written.
    already_there = len(folder.checkpoints()) if progress.step else 0
    count = max(1, min(saves_left, most_at_once - already_there))

    free = shutil.disk_usage(folder.path).free
    if count * size > free:
        keep_fewer = f"use --keep_checkpoints={free // size - 1}, " if free >= 2 * size else ""
        raise UserError(
            f"No space in {folder.path} for {count} checkpoints of {size / 1e6:,.1f} MB:"
            f" {free / 1e6:,.1f} MB are free. Free some space, {keep_fewer}or choose another"
            " --model_dir."
        )

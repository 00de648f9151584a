"""Saves and restores the whole state of a run, so that a resume continues it exactly.

That state is the weights, the optimizer's moments, the loss scale, the position in the data, and
each layer's memory. Only rank 0 touches the files. Rank r holds the memories of the batch's
sequences r, r + ranks, and so on, and a checkpoint holds those of all sequences in order. So a run
can resume on another number of ranks.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ..checkpoints import bundle
from ..checkpoints.bundle import Checkpoint
from ..checkpoints.model_folder import ModelFolder
from ..distributed.backend import on_first_rank
from ..system.console import log
from .step import Progress, Trainer

Memories = dict[str, np.ndarray]  # By name, each [micro_batch_size, length, ...].

VALIDATIONS_SINCE_BEST_KEY = "run/validations_since_best"
_SCALES_LOSS_KEY = "run/scales_loss"
_SAVED_METRICS = ("loss_scale", "skipped", "skipped_in_a_row", "finite_in_a_row", "first_loss")


def save(trainer: Trainer, folder: ModelFolder) -> Path:
    """Adds a checkpoint, prunes older ones, and returns its prefix. Every rank must call this."""
    progress = trainer.progress
    moments = trainer.optimizer.moments
    groups = {"": trainer.model.weights} | {f"/{slot}": moments[slot] for slot in moments}
    others = _scalars(trainer)
    others |= {f"run/{name}": variable for name, variable in trainer.optimizer_state.items()}
    others |= {f"run/{name}": memory for name, memory in _gather_memories(trainer).items()}

    def write() -> None:
        folder.add(progress.step, lambda prefix: bundle.write(prefix, groups, others))
        folder.prune(trainer.train_config.keep_checkpoints, progress.best_step, bundle.is_ours)

    on_first_rank(trainer.backend, write)
    return folder.checkpoint(progress.step)


def _scalars(trainer: Trainer) -> dict[str, Any]:
    progress = trainer.progress
    return {
        bundle.STEP_KEY: np.int64(progress.step),
        bundle.MICRO_BATCHES_READ_KEY: np.int64(progress.micro_batches_read),
        bundle.MICRO_BATCH_SIZE_KEY: np.int64(trainer.train_config.micro_batch_size),
        bundle.TGT_LEN_KEY: np.int64(trainer.context.tgt_len),
        bundle.BEST_STEP_KEY: np.int64(progress.best_step),
        bundle.BEST_LOSS_KEY: np.float64(progress.best_loss),
        VALIDATIONS_SINCE_BEST_KEY: np.int64(progress.validations_since_best),
        _SCALES_LOSS_KEY: np.int64(trainer.scales_loss),
        **{f"run/{name}": getattr(trainer.metrics, name) for name in _SAVED_METRICS},
    }


def _gather_memories(trainer: Trainer) -> dict[str, tf.Tensor]:
    """Returns the memories of all ranks on rank 0, and nothing on the others."""
    batch_size = trainer.train_config.micro_batch_size
    memories = {}
    for name, own in trainer.accumulator.memories.items():
        by_rank = trainer.backend.gather(tf.cast(own, tf.float32).numpy())
        if trainer.backend.rank == 0:
            interleaved = by_rank.swapaxes(0, 1).reshape(batch_size, *own.shape[1:])
            memories[name] = tf.constant(interleaved)
    return memories


def restore(trainer: Trainer, checkpoint: Checkpoint) -> Memories:
    """Loads a checkpoint on rank 0. Returns the memories of all ranks, for `broadcast`."""
    trainer.model.weights.assign(checkpoint.source())
    _restore_optimizer(trainer, checkpoint)
    # A loss scale is of no use to a run that has changed its precision.
    if checkpoint.number(_SCALES_LOSS_KEY, None) == trainer.scales_loss:
        for name in _SAVED_METRICS:
            getattr(trainer.metrics, name).assign(checkpoint[f"run/{name}"])
    trainer.progress.step = checkpoint.step
    trainer.progress.micro_batches_read = _position_in_data(trainer, checkpoint)

    saved_batch_size = checkpoint.number(bundle.MICRO_BATCH_SIZE_KEY, None)
    if saved_batch_size != trainer.train_config.micro_batch_size:
        return {}
    return {name: checkpoint[f"run/{name}"] for name in trainer.accumulator.memories}


def _restore_optimizer(trainer: Trainer, checkpoint: Checkpoint) -> None:
    optimizer = trainer.optimizer
    if not all(checkpoint.has_slot(f"/{slot}") for slot in optimizer.moments):
        name = optimizer.config.optimizer
        log.info(
            f"The checkpoint has no state for --optimizer={name}, so the moments start at zero."
        )
        return
    for slot, moment in optimizer.moments.items():
        moment.assign(checkpoint.source(f"/{slot}"))
    optimizer.steps.assign(checkpoint.step)  # NVIDIA's checkpoints have no count of their own.
    for name, variable in trainer.optimizer_state.items():
        if f"run/{name}" in checkpoint.shapes:
            variable.assign(checkpoint[f"run/{name}"])


def _position_in_data(trainer: Trainer, checkpoint: Checkpoint) -> int:
    """Returns how many micro-batches of the run's present shape the checkpoint has read."""
    batch_size = trainer.train_config.micro_batch_size
    tgt_len = trainer.context.tgt_len
    if not checkpoint.has_run_state:
        log.info(
            "The checkpoint has no memory or position in the data. Training starts with an empty"
            " memory, at the position that the checkpoint's step implies."
        )
        return checkpoint.step * trainer.train_config.batch_chunk

    position = round(checkpoint.tokens_read / (batch_size * tgt_len))
    old_batch_size = checkpoint.number(bundle.MICRO_BATCH_SIZE_KEY, 0)
    old_tgt_len = checkpoint.number(bundle.TGT_LEN_KEY, 0)
    if (old_batch_size, old_tgt_len) != (batch_size, tgt_len):
        memory = "" if old_batch_size == batch_size else ", with an empty memory"
        log.info(
            f"A micro-batch had {old_batch_size} sequences of {old_tgt_len} tokens, and now has"
            f" {batch_size} of {tgt_len}. Training continues after the same number of tokens, at"
            f" micro-batch {position}{memory}."
        )
    return position


def broadcast(trainer: Trainer, memories: Memories) -> None:
    """Gives every rank the state of rank 0, and its own sequences of that rank's `memories`."""
    backend = trainer.backend
    progress = on_first_rank(backend, lambda: dataclasses.asdict(trainer.progress))
    trainer.progress = Progress(**progress)
    backend.broadcast(trainer.model.weights.flat())
    if trainer.progress.step:  # Before the first step, all ranks have the same zeros.
        for moment in trainer.optimizer.moments.values():
            backend.broadcast(moment.flat())
        backend.broadcast([*trainer.optimizer_state.values(), *trainer.metrics])
    for name in on_first_rank(backend, lambda: list(memories)):
        _scatter_memory(trainer, trainer.accumulator.memories[name], memories.get(name))


def _scatter_memory(trainer: Trainer, own: tf.Variable, saved: np.ndarray | None) -> None:
    """Fills `own` with this rank's sequences of `saved`, which only rank 0 has."""
    backend = trainer.backend
    values = np.zeros((trainer.train_config.micro_batch_size, *own.shape[1:]), np.float32)
    # If --mem_len has changed, the most recent tokens are kept.
    length = 0 if saved is None else min(values.shape[1], saved.shape[1])
    if saved is not None and length:
        values[:, -length:] = saved[:, -length:]
    of_all_ranks = tf.Variable(values)
    backend.broadcast([of_all_ranks])
    own.assign(tf.cast(of_all_ranks[backend.rank :: backend.size], own.dtype))

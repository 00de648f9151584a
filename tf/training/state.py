"""A run's whole state in and out of a checkpoint. Rank 0 alone touches the files."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from ..checkpoints import bundle
from ..checkpoints.bundle import Checkpoint
from ..checkpoints.model_folder import ModelFolder
from ..checkpoints.saved_checkpoint import BEST_LOSS_KEY, BEST_STEP_KEY
from ..distributed.backend import on_first_rank
from ..system.console import log, nvidia_log
from .step import Progress, Trainer

SINCE_BEST_KEY = "run/validations_since_best"
_COUNTERS = ("loss_scale", "skipped", "skipped_in_a_row", "finite_in_a_row", "first_loss")


def save(trainer: Trainer, folder: ModelFolder) -> None:
    """Every rank must call this together."""
    progress, optimizer = trainer.progress, trainer.optimizer
    others: dict[str, Any] = {
        "global_step": np.int64(progress.step),
        "run/position": np.int64(progress.micro_batches_read),
        "run/streams": np.int64(trainer.train_config.micro_batch_size),
        "run/tgt_len": np.int64(trainer.context.tgt_len),
        "run/scales_loss": np.int64(trainer.scales_loss),
        **{f"run/{name}": variable for name, variable in trainer.optimizer_state.items()},
        BEST_STEP_KEY: np.int64(progress.best_step),
        BEST_LOSS_KEY: np.float64(progress.best_loss),
        SINCE_BEST_KEY: np.int64(progress.validations_since_best),
        **{f"run/{name}": getattr(trainer.metrics, name) for name in _COUNTERS},
    }
    for name, own in trainer.accumulator.memories.items():
        by_rank = trainer.backend.gather(tf.cast(own, tf.float32).numpy())
        if trainer.backend.rank == 0:  # Rank r holds the streams r, r + R, ...
            streams = by_rank.swapaxes(0, 1).reshape(
                trainer.train_config.micro_batch_size, *own.shape[1:]
            )
            others[f"run/{name}"] = tf.constant(streams)
    groups = {
        "": trainer.model.weights,
        **{f"/{n}": moment for n, moment in optimizer.moments.items()},
    }

    def write() -> None:
        folder.add(progress.step, lambda prefix: bundle.write(prefix, groups, others))
        folder.prune(trainer.train_config.keep_checkpoints, progress.best_step, bundle.is_ours)

    on_first_rank(trainer.backend, write)
    nvidia_log.info("Model saved in path: %s", folder.checkpoint(progress.step))


def restore(trainer: Trainer, saved: Checkpoint) -> dict[str, np.ndarray]:
    """Rank 0's part of a resume. Returns the state of every stream, for `share`."""
    optimizer, progress = trainer.optimizer, trainer.progress
    trainer.model.weights.assign(saved.source())
    if all(saved.has_slot(f"/{name}") for name in optimizer.moments):
        for name, slot in optimizer.moments.items():
            slot.assign(saved.source(f"/{name}"))
        optimizer.steps.assign(saved.step)  # The original's checkpoints have no other count.
        for name, variable in trainer.optimizer_state.items():
            if f"run/{name}" in saved.shapes:
                variable.assign(saved[f"run/{name}"])
    else:
        log.info("The checkpoint has no %s state; that starts afresh", optimizer.config.optimizer)
    if saved.number("run/scales_loss", None) == trainer.scales_loss:
        for name in _COUNTERS:
            getattr(trainer.metrics, name).assign(saved[f"run/{name}"])
    progress.step, progress.micro_batches_read = saved.step, _position(trainer, saved)
    if saved.number("run/streams", None) != trainer.train_config.micro_batch_size:
        return {}
    return {name: saved[f"run/{name}"] for name in trainer.accumulator.memories}


def share(trainer: Trainer, streams: dict[str, np.ndarray]) -> None:
    """Gives every rank the state of rank 0, and its own of that rank's `streams`."""
    backend, optimizer = trainer.backend, trainer.optimizer
    progress, names = on_first_rank(
        backend, lambda: (dataclasses.asdict(trainer.progress), list(streams))
    )
    trainer.progress = Progress(**progress)
    backend.broadcast(trainer.model.weights.flat())
    if trainer.progress.step:
        slots = [part for slot in optimizer.moments.values() for part in slot.flat()]
        backend.broadcast([*slots, *trainer.optimizer_state.values(), *trainer.metrics])
    for name in names:
        own = trainer.accumulator.memories[name]
        rows = np.zeros((trainer.train_config.micro_batch_size, *own.shape[1:]), np.float32)
        if streams and (kept := min(rows.shape[1], streams[name].shape[1])):
            rows[:, -kept:] = streams[name][:, -kept:]
        backend.broadcast([every := tf.Variable(rows)])
        own.assign(tf.cast(every[backend.rank :: backend.size], own.dtype))


def holds_a_run(saved: Checkpoint) -> bool:
    """False for the original's checkpoints, and for imported and averaged ones."""
    return "run/position" in saved.shapes


def _position(trainer: Trainer, saved: Checkpoint) -> int:
    train, tgt_len = trainer.train_config, trainer.context.tgt_len
    position: int = saved.number("run/position", saved.step * train.batch_chunk)
    if not holds_a_run(saved):
        log.info("The checkpoint has no memory or place in the data; going on from its step")
        return position
    streams, length = saved.number("run/streams", 0), saved.number("run/tgt_len", 0)
    if (streams, length) == (train.micro_batch_size, tgt_len):
        return position
    position = round(position * streams * length / (train.micro_batch_size * tgt_len))
    log.info(
        "The batch layout changed from %d streams of %d tokens to %d of %d; going on from the"
        " matching place in the data, batch %d%s",
        *(streams, length, train.micro_batch_size, tgt_len, position),
        "" if streams == train.micro_batch_size else ", with an empty memory",
    )
    return position

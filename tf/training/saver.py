"""Decides when a run saves a checkpoint, and saves only weights that still work."""

import dataclasses
import math
import time
from collections.abc import Callable

from ..system.console import log
from .divergence import divergence_error, require_not_diverged
from .step import Trainer


class Saver:
    """Calls `write_checkpoint`. Every rank has one, and all must save together."""

    def __init__(self, trainer: Trainer, write_checkpoint: Callable[[], None]) -> None:
        self._trainer = trainer
        self._write_checkpoint = write_checkpoint
        self._saved_progress = dataclasses.replace(trainer.progress)
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        """Returns whether this step is a multiple of --save_steps, or has the best validation."""
        progress = self._trainer.progress
        save_steps = self._trainer.train_config.save_steps
        is_multiple = save_steps > 0 and progress.step % save_steps == 0
        return is_multiple or progress.step == progress.best_step

    def is_overdue(self) -> bool:
        """Returns whether --save_minutes have passed without a save, by this rank's clock."""
        limit = 60 * self._trainer.train_config.save_minutes
        return 0 < limit <= time.monotonic() - self._saved_at

    def save(self, *, is_last: bool) -> None:
        """Saves the run, unless its last step has ruined the weights."""
        trainer = self._trainer
        progress = trainer.progress
        loss = trainer.loss_with_current_weights()
        require_not_diverged(trainer, trainer.read_metrics(), loss)
        if math.isfinite(loss):
            self._write_checkpoint()
            self._saved_progress = dataclasses.replace(progress)
        elif is_last:
            raise divergence_error(trainer, "the loss or the weights are not finite")
        else:
            # One batch may overflow in float16, so the run goes on. But the best step must be one
            # that has a checkpoint.
            log.warning(
                "Not saving step %d, whose loss is not finite. Training goes on.", progress.step
            )
            progress.best_step = self._saved_progress.best_step
            progress.best_loss = self._saved_progress.best_loss
        self._saved_at = time.monotonic()

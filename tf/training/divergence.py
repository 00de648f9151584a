"""Stops a run that has diverged, before its weights can replace good ones."""

import math

from ..system.errors import UserError
from .step import Metrics, Trainer

_MAX_SKIPPED_IN_A_ROW = 25  # Enough for the loss scale to fall from its first value to 1.


def require_not_diverged(trainer: Trainer, metrics: Metrics, loss: float) -> None:
    """Raises a UserError if steps keep overflowing, or if `loss` is far worse than guessing."""
    if metrics.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
        cause = f"the gradients of the last {metrics.skipped_in_a_row:.0f} steps were not finite"
        raise divergence_error(trainer, cause)
    uniform_loss = math.log(trainer.model.config.vocab_size + 1)
    if loss > max(3 * uniform_loss, 2 * metrics.first_loss):
        raise divergence_error(trainer, f"the loss is {loss:.4g}, far worse than random guessing")


def divergence_error(trainer: Trainer, cause: str) -> UserError:
    precision = ", or use --amp_dtype=bfloat16" if trainer.scales_loss else ""
    return UserError(
        f"Training diverged by step {trainer.progress.step}: {cause}. These weights were not"
        f" saved. Lower --learning_rate or raise --warmup_steps{precision}."
    )

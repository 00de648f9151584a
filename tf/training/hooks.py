"""What happens between updates: log lines, validation, checkpoints, the bar and the trace."""

import math
import time

import numpy as np
import tensorflow as tf

from ..console import log, progress_bar
from ..data_utils import Batch, Records
from ..errors import UserError
from ..exp_utils import SpeedMeter, loss_columns, perplexity
from ..inference.evaluation import CachedScorer, first_batches
from ..model_folder import ModelFolder
from ..profiling import Profiler
from . import state
from .curves import Curves
from .loop import Hook, Update
from .step import Metrics, Trainer

MAX_SKIPPED_IN_A_ROW = 25  # Enough for the loss scale to fall from its first value to 1.


def require_sound(trainer: Trainer, metrics: Metrics, *, saving: bool = False) -> None:
    """Stops a run that has diverged. The bar is higher for weights that are to be saved."""
    ceiling = max(3 * math.log(trainer.model.config.vocab_size + 1), 2 * metrics.first_loss)
    if metrics.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        cause = f"the last {metrics.skipped_in_a_row:.0f} updates were not finite"
    elif metrics.loss > ceiling:
        cause = f"the loss is {metrics.loss:.4g}, far worse than a guess"
    elif saving and metrics.last_loss > ceiling:
        cause = f"the loss is {metrics.last_loss:.4g}, far worse than a guess"
    elif saving and not (math.isfinite(metrics.last_loss) and _finite(trainer)):
        cause = "the loss or the weights are not finite"
    else:
        return
    precision = ", or use --amp_dtype=bfloat16" if trainer.scales_loss else ""
    raise UserError(
        f"Training diverged by step {trainer.progress.step}: {cause}. These weights were not saved."
        f" Lower --learning_rate or raise --warmup_steps{precision}."
    )


def _finite(trainer: Trainer) -> bool:
    return bool(tf.math.is_finite(tf.linalg.global_norm(trainer.model.weights.parts)))


class LogHook(Hook):
    def __init__(self, trainer: Trainer, curves: Curves) -> None:
        self.trainer, self.curves = trainer, curves
        self.meter = SpeedMeter(warm_up=3)
        self.loss = math.nan
        self._tokens, self._seconds = 0, 0.0
        self._skipped = float(trainer.metrics.skipped)

    def after_update(self, update: Update) -> None:
        self._tokens += update.tokens
        self._seconds += update.seconds
        if update.step % self.trainer.settings.train.log_interval and not update.last:
            return
        start = time.perf_counter()
        metrics = self.trainer.read_metrics(reset=True)  # Waits for the device to catch up.
        self._seconds += time.perf_counter() - start
        self.meter.add(self._tokens, self._seconds)
        self._write(update.step, metrics, self._tokens / self._seconds)
        self.loss, self._tokens, self._seconds = metrics.loss, 0, 0.0
        require_sound(self.trainer, metrics)

    def _write(self, step: int, metrics: Metrics, speed: float) -> None:
        rate = self.trainer.learning_rate
        log.info(
            "step %d | lr %.9f | %s, tok/s %6.0f", step, rate, loss_columns(metrics.loss), speed
        )
        if new := metrics.skipped - self._skipped:
            log.info("Skipped %d updates that were not finite, %d in all", new, metrics.skipped)
        self._skipped = metrics.skipped
        figures = {
            "lr": rate,
            "train_loss": metrics.loss,
            "train_perplexity": perplexity(metrics.loss),
            "train_throughput": speed,
            "grad_norm": metrics.gradient_norm,
            "loss_scale": metrics.loss_scale,
            "skipped_steps": metrics.skipped,
        }
        self.curves.add(step, figures)


class ValidationHook(Hook):
    """Scores the valid split on a memory of its own. The ranks share its rows."""

    def __init__(self, trainer: Trainer, records: Records, curves: Curves) -> None:
        self.trainer, self.records, self.curves = trainer, records, curves
        self.loss = math.nan
        engine, context = trainer.engine, trainer.settings.evaluation_context
        self._rows = range(engine.rank, records.batch_size, engine.size)
        self._score = CachedScorer(trainer.model, len(self._rows), context) if self._rows else None

    def after_update(self, update: Update) -> None:
        train, progress = self.trainer.settings.train, self.trainer.progress
        if update.step % train.eval_interval and update.step != train.train_steps:
            return
        total, tokens = self.trainer.engine.sum(self._total_and_tokens())
        self.loss = loss = float(total / tokens)
        if best := loss < progress.best_loss:
            progress.best_step, progress.best_loss = update.step, loss
        mark = ", the best so far" if best else ""
        log.info(
            "Validation after %d updates: loss %.4f, perplexity %.2f%s",
            *(update.step, loss, perplexity(loss), mark),
        )
        self.curves.add(update.step, {"valid_loss": loss, "valid_perplexity": perplexity(loss)})

    def _total_and_tokens(self) -> np.ndarray:
        sums = np.zeros(2)
        if self._score:
            self._score.cache.refresh_positions()
            self._score.cache.reset()
            for inputs, labels in first_batches(self.records, self.trainer.settings.evaluation):
                losses = self._score(Batch(inputs[self._rows], labels[self._rows]))
                sums += losses.sum(dtype=np.float64), losses.size
        return sums


class SaveHook(Hook):
    def __init__(self, trainer: Trainer, folder: ModelFolder) -> None:
        self.trainer, self.folder = trainer, folder

    def after_update(self, update: Update) -> None:
        interval, best = self.trainer.settings.train.save_steps, self.trainer.progress.best_step
        if update.last or update.step == best or (interval and update.step % interval == 0):
            metrics = self.trainer.read_metrics()
            if not (update.last or math.isfinite(metrics.last_loss)):
                log.warning("Not saving step %d, whose loss is not finite", update.step)
                return
            require_sound(self.trainer, metrics, saving=True)
            log.info("Model saved in path: %s", state.save(self.trainer, self.folder))


class ProgressBarHook(Hook):
    def __init__(self, trainer: Trainer) -> None:
        steps = trainer.settings.train.train_steps
        self._bar = progress_bar("Training", steps, initial=trainer.progress.step, unit="step")

    def after_update(self, update: Update) -> None:
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


class ProfileHook(Hook):
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler

    def after_update(self, update: Update) -> None:
        self._profiler.step()

    def close(self) -> None:
        self._profiler.stop()

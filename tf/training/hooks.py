"""What happens between updates: log lines, validation, checkpoints, the bar and the trace."""

import math
import time

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from ..checkpoints.folder import ModelFolder
from ..console import log, nvidia_log, progress_bar
from ..data_utils import Batch, Records
from ..errors import UserError
from ..exp_utils import Profiler, SpeedMeter, loss_columns, perplexity
from ..inference.evaluation import CachedScorer, first_batches
from . import state
from .curves import Curves
from .loop import Hook, Request, Update
from .step import Metrics, Trainer

MAX_SKIPPED_IN_A_ROW = 25  # Enough for the loss scale to fall from its first value to 1.
MANY_PASSES = 10


def _require_sound(trainer: Trainer, metrics: Metrics, loss: float) -> None:
    """Stops a run that has diverged."""
    if metrics.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        raise _diverged(trainer, f"the last {metrics.skipped_in_a_row:.0f} updates were not finite")
    if loss > max(3 * math.log(trainer.model.config.vocab_size + 1), 2 * metrics.first_loss):
        raise _diverged(trainer, f"the loss is {loss:.4g}, far worse than a guess")


def _diverged(trainer: Trainer, cause: str) -> UserError:
    precision = ", or use --amp_dtype=bfloat16" if trainer.scales_loss else ""
    return UserError(
        f"Training diverged by step {trainer.progress.step}: {cause}. These weights were not saved."
        f" Lower --learning_rate or raise --warmup_steps{precision}."
    )


class LogHook(Hook):
    """`pass_tokens` is the length of the training text."""

    def __init__(self, trainer: Trainer, curves: Curves, pass_tokens: int) -> None:
        self.trainer, self.curves = trainer, curves
        self.meter, self.loss = SpeedMeter(warm_up=3), math.nan
        self._tokens, self._seconds = 0, 0.0
        self._skipped = float(trainer.metrics.skipped)
        settings = trainer.settings
        self._pass_batches = pass_tokens / (settings.train.streams * settings.context.tgt_len)
        self._warm: tuple[int, float] | None = None  # The first update also compiles.
        log.info("The run makes %.4g passes over the training text", self._passes)
        if self._passes > MANY_PASSES and not settings.train.eval_interval:
            log.info(
                "So many may overfit. --eval_interval=N --use_best would keep the best weights"
            )

    @property
    def _passes(self) -> float:
        train, progress = self.trainer.settings.train, self.trainer.progress
        to_come = (train.train_steps - progress.step) * train.batch_chunk
        return (progress.position + to_come) / self._pass_batches

    def after_update(self, update: Update) -> None:
        self._tokens += update.tokens
        self._seconds += update.seconds
        if update.step % self.trainer.settings.train.log_interval == 0 or update.last:
            self.flush()
        self._warm = self._warm or (update.step, time.monotonic())

    def flush(self) -> None:
        """Logs the updates since the last line, if there are any."""
        if not self._tokens:
            return
        start = time.perf_counter()
        metrics = self.trainer.read_metrics(reset=True)  # Waits for the device to catch up.
        self._seconds += time.perf_counter() - start
        self.meter.add(self._tokens, self._seconds)
        self._write(self.trainer.progress.step, metrics, self._tokens / self._seconds)
        self._show_time_left()
        self.loss, self._tokens, self._seconds = metrics.loss, 0, 0.0
        _require_sound(self.trainer, metrics, metrics.loss)

    def _show_time_left(self) -> None:
        progress, each = self.trainer.progress, self._seconds
        if self._warm and progress.step > self._warm[0]:  # With validations and saves.
            each = (time.monotonic() - self._warm[1]) / (progress.step - self._warm[0])
        left = each * (self.trainer.settings.train.train_steps - progress.step)
        done = progress.position / self._pass_batches
        log.info("%.2f of %.2f passes, %s left", done, self._passes, tqdm.format_interval(left))

    def _write(self, step: int, metrics: Metrics, speed: float) -> None:
        rate = self.trainer.learning_rate
        nvidia_log.info(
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
    """Scores the valid split on a memory of its own. The ranks share its rows.

    `since_best` counts the validations in a row that have not been the best.
    """

    def __init__(self, trainer: Trainer, records: Records, curves: Curves, since_best: int) -> None:
        self.trainer, self.records, self.curves = trainer, records, curves
        self.loss, self.since_best = math.nan, since_best
        engine, context = trainer.engine, trainer.settings.evaluation_context
        self._rows = range(engine.rank, records.batch_size, engine.size)
        self._score = CachedScorer(trainer.model, len(self._rows), context) if self._rows else None

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.trainer.settings.train.patience <= self.since_best

    def after_update(self, update: Update) -> None:
        progress = self.trainer.progress
        if update.step % self.trainer.settings.train.eval_interval and not update.finished:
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
        self.since_best = 0 if best else self.since_best + 1
        if loss > progress.best_loss and (self.since_best == 1 or update.finished):
            kept = "The model folder stands for that one"
            if not self.trainer.settings.train.use_best:
                kept = "--eval_ckpt_path=best selects that one"
            log.warning(
                "Validation has turned upwards, so the model may be overfitting. The best was"
                f" {progress.best_loss:.4f}, after {progress.best_step} updates. {kept}"
            )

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
    def __init__(
        self, trainer: Trainer, folder: ModelFolder, validation: ValidationHook | None
    ) -> None:
        self.trainer, self.folder, self.validation = trainer, folder, validation
        self._saved_best = trainer.progress.best_step, trainer.progress.best_loss
        self._saved_at = time.monotonic()

    def request(self) -> Request:
        due = 0 < 60 * self.trainer.settings.train.save_minutes <= time.monotonic() - self._saved_at
        return Request.SAVE if due else Request.NOTHING

    def after_update(self, update: Update) -> None:
        trainer, progress, validation = self.trainer, self.trainer.progress, self.validation
        interval = trainer.settings.train.save_steps
        due = update.save or (interval and update.step % interval == 0)
        last = update.last or (validation and validation.out_of_patience)
        if not (due or last or update.step == progress.best_step):
            return
        loss = trainer.trial_loss()
        _require_sound(trainer, trainer.read_metrics(), loss)
        if math.isfinite(loss + float(tf.linalg.global_norm(trainer.model.weights.parts))):
            saved = state.save(trainer, self.folder, validation.since_best if validation else 0)
            nvidia_log.info("Model saved in path: %s", saved)
            self._saved_best = progress.best_step, progress.best_loss
        elif last:
            raise _diverged(trainer, "the loss or the weights are not finite")
        else:
            log.warning("Not saving step %d, whose loss is not finite", update.step)
            progress.best_step, progress.best_loss = self._saved_best
        self._saved_at = time.monotonic()


class OutOfPatience(Exception):
    """Finishes a run early. All ranks know the validation loss, so all raise it together."""


class PatienceHook(Hook):
    """Comes after the hook that saves."""

    def __init__(self, validation: ValidationHook) -> None:
        self._validation = validation

    def after_update(self, update: Update) -> None:
        if self._validation.out_of_patience and not update.finished:
            raise OutOfPatience


class WatchHook(Hook):
    """Moves the progress bar and the profiler on."""

    def __init__(self, trainer: Trainer, profiler: Profiler) -> None:
        self._trainer = trainer
        steps, self._profiler = trainer.settings.train.train_steps, profiler
        self._bar = progress_bar("Training", steps, initial=trainer.progress.step, unit="step")

    def after_update(self, update: Update) -> None:
        self._profiler.step()
        self._bar.total = self._trainer.settings.train.train_steps
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
        self._profiler.stop()

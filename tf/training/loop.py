"""The training loop: update, then log, validate and save as each is due."""

import contextlib
import dataclasses
import itertools
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from tqdm import tqdm

from ..data_utils import Batch
from ..distributed.backend import on_first_rank
from ..distributed.supervisor import on_stop_signal
from ..exp_utils import Profiler, SpeedMeter, loss_columns, perplexity
from ..system.console import log, nvidia_log, progress_bar
from ..system.errors import UserError
from .pacing import Pacer
from .step import Metrics, Trainer

MAX_SKIPPED_IN_A_ROW = 25  # Enough for the loss scale to fall from its first value to 1.


@dataclasses.dataclass
class Loop:
    """Every rank runs it, and takes the same turns. `pass_batches` make one pass over the text.

    `record` keeps a step's figures, and `record_length` a length that the `pacer` has moved.
    """

    trainer: Trainer
    pass_batches: float
    save: Callable[[], None]
    record: Callable[[int, Mapping[str, float]], None]
    record_length: Callable[[int], int]
    validate: Callable[[], float] | None = None
    pacer: Pacer | None = None
    profiler: Profiler = dataclasses.field(default_factory=lambda: Profiler(None))

    def __post_init__(self) -> None:
        self.speed, self.train_loss, self.valid_loss = SpeedMeter(warm_up=3), math.nan, math.nan
        self._train, self._progress = self.trainer.train_config, self.trainer.progress
        self._tokens, self._seconds = 0, 0.0  # Since the last log line.
        self._skipped = self.trainer.read_metrics().skipped
        self._saved, self._saved_at = dataclasses.replace(self._progress), time.monotonic()
        self._first_step, self._warm_at = self._progress.step + 1, 0.0

    def run(self, batches: Iterator[Batch]) -> int:
        """Trains until the run is finished. Returns the signal that stopped it sooner, or 0."""
        train, progress, upcoming = self._train, self._progress, next(batches)
        bar = progress_bar("Training", progress.train_steps, initial=progress.step, unit="step")
        if not self.pacer:
            log.info("The run makes %.2f passes over the training text", self._passes)
        with _stop_signals() as signals, bar, self.profiler:
            while True:
                *chunks, upcoming = upcoming, *itertools.islice(batches, train.batch_chunk)
                stop, overdue = self._update(chunks, upcoming, signals)
                step = progress.step
                if self.pacer and step == self.pacer.due and step < progress.train_steps:
                    bar.total = self._pace(self.pacer)
                bar.update()
                finished = step == progress.train_steps
                if step % train.log_interval == 0 or finished or stop:
                    self._log()
                if self.validate and (step % train.eval_interval == 0 or finished):
                    self._note_validation(self.validate())
                if not finished and 0 < train.patience <= progress.validations_since_best:
                    self._log()
                    log.info(f"Finished at step {step}: {train.patience} validations did no better")
                    finished = True
                due = overdue or (train.save_steps and step % train.save_steps == 0)
                if due or finished or stop or step == progress.best_step:
                    self._save_if_sound(last=finished or bool(stop))
                if finished or stop:
                    return 0 if finished else stop

    def _update(self, chunks: list[Batch], upcoming: Batch, signals: list[int]) -> tuple[int, bool]:
        """Returns, from one exchange, the first rank's signal and whether a clock wants a save."""
        backend, start = self.trainer.backend, time.perf_counter()
        self.trainer.train_step(chunks, upcoming)
        overdue = 0 < 60 * self._train.save_minutes <= time.monotonic() - self._saved_at
        numbers, wishes = backend.gather(np.array([next(iter(signals), 0), overdue], np.int64)).T
        if self._progress.step == self._first_step + 1:  # The first has compiled.
            self._tokens, self._seconds = 0, 0.0
        self._tokens += sum(chunk.labels.size for chunk in chunks) * backend.size
        self._seconds += time.perf_counter() - start
        self._warm_at = self._warm_at or time.monotonic()
        self.profiler.step()
        return int(next(filter(None, numbers), 0)), bool(wishes.any())

    def _pace(self, pacer: Pacer) -> int:
        progress = self._progress
        self.trainer.read_metrics()  # Waits for the device to catch up.
        progress.train_steps = on_first_rank(
            self.trainer.backend,
            lambda: self.record_length(pacer.length(progress.step, progress.train_steps)),
        )
        pacer.move_on(progress.step, progress.train_steps)
        if pacer.due is None:
            log.info(
                f"The length is settled: {progress.train_steps} updates, {self._passes:.2f} passes"
            )
        return progress.train_steps

    @property
    def _passes(self) -> float:
        to_come = (self._progress.train_steps - self._progress.step) * self._train.batch_chunk
        return (self._progress.micro_batches_read + to_come) / self.pass_batches

    def _log(self) -> None:
        if not self._tokens:
            return
        step, rate, start = self._progress.step, self.trainer.learning_rate, time.perf_counter()
        metrics = self.trainer.read_metrics(reset_loss=True)  # Waits for the device to catch up.
        seconds = self._seconds + time.perf_counter() - start
        speed, loss = self._tokens / seconds, metrics.loss
        self.speed.add(self._tokens, seconds, compiled=step == self._first_step)
        self.train_loss, self._tokens, self._seconds = loss, 0, 0.0
        nvidia_log.info(
            "step %d | lr %.9f | %s, tok/s %6.0f", step, rate, loss_columns(loss), speed
        )
        if new := metrics.skipped - self._skipped:
            log.info("Skipped %d updates that were not finite, %d in all", new, metrics.skipped)
        self._skipped = metrics.skipped
        figures = {
            "lr": rate,
            "train_loss": loss,
            "train_perplexity": perplexity(loss),
            "train_throughput": speed,
            "grad_norm": metrics.gradient_norm,
            "loss_scale": metrics.loss_scale,
            "skipped_steps": metrics.skipped,
        }
        self.record(step, figures)
        self._say_how_far()
        self._require_sound(metrics, loss)

    def _say_how_far(self) -> None:
        progress = self._progress
        said = f"{progress.micro_batches_read / self.pass_batches:.2f}"
        said += " passes" if self.pacer and self.pacer.due else f" of {self._passes:.2f} passes"
        if timed := progress.step - self._first_step:  # With validations and saves.
            left = (
                (time.monotonic() - self._warm_at) / timed * (progress.train_steps - progress.step)
            )
            said += f", {tqdm.format_interval(left)} left"
        log.info("%s", said)

    def _note_validation(self, loss: float) -> None:
        progress, self.valid_loss = self._progress, loss
        if is_best := loss < progress.best_loss:
            progress.best_step, progress.best_loss = progress.step, loss
        progress.validations_since_best = 0 if is_best else progress.validations_since_best + 1
        verdict = "the best so far" if is_best else f"no better than after {progress.best_step}"
        log.info(
            f"Validation after {progress.step} updates: loss {loss:.4f},"
            f" perplexity {perplexity(loss):.2f}, {verdict}"
        )
        self.record(progress.step, {"valid_loss": loss, "valid_perplexity": perplexity(loss)})

    def _save_if_sound(self, *, last: bool) -> None:
        progress, loss = self._progress, self.trainer.loss_with_current_weights()
        self._require_sound(self.trainer.read_metrics(), loss)
        if math.isfinite(loss):
            self.save()
            self._saved = dataclasses.replace(progress)
        elif last:
            raise self._diverged("the loss or the weights are not finite")
        else:
            log.warning("Not saving step %d, whose loss is not finite", progress.step)
            progress.best_step, progress.best_loss = self._saved.best_step, self._saved.best_loss
        self._saved_at = time.monotonic()

    def _require_sound(self, metrics: Metrics, loss: float) -> None:
        if metrics.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise self._diverged(f"the last {metrics.skipped_in_a_row:.0f} updates were not finite")
        guess = math.log(self.trainer.model.config.vocab_size + 1)
        if loss > max(3 * guess, 2 * metrics.first_loss):
            raise self._diverged(f"the loss is {loss:.4g}, far worse than a guess")

    def _diverged(self, cause: str) -> UserError:
        precision = ", or use --amp_dtype=bfloat16" if self.trainer.scales_loss else ""
        return UserError(
            f"Training diverged by step {self._progress.step}: {cause}. These weights were not"
            f" saved. Lower --learning_rate or raise --warmup_steps{precision}."
        )


@contextlib.contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collects the signals. After the first, Ctrl-C ends the run at once."""
    signals: list[int] = []
    # A notebook or a Python prompt must outlive its run.
    at_once = signal.default_int_handler if hasattr(sys, "ps1") else signal.SIG_DFL

    def note(number: int) -> None:
        signals.append(number)
        signal.signal(signal.SIGINT, at_once)
        log.info("Stopping after this update and a save. Ctrl-C again stops at once")

    with on_stop_signal(note):
        yield signals

"""Measures a run as it goes: its loss, its speed, its epochs and its best validation."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..config.command_settings import ReportConfig
from ..data_utils import Batch
from ..exp_utils import Profiler, SpeedMeter, exit_status, perplexity
from ..system.exit_status import SUCCESS
from .divergence import require_not_diverged
from .reporter import LogInterval, Reporter, RunStatus
from .step import Trainer

_WARM_UP_INTERVALS = 3  # As in NVIDIA's release, the mean throughput leaves these out.


class Monitor(contextlib.ExitStack):
    """Passes what it measures to `reporter`, and to `record(step, figures)` for the curves.

    Every rank has one, and all must call its methods together. The training loop runs in its
    `with` block.
    """

    def __init__(
        self,
        trainer: Trainer,
        reporter: Reporter,
        record: Callable[[int, Mapping[str, float]], None],
        *,
        micro_batches_per_epoch: float,
        length_is_fixed: bool = True,
        profiler: Profiler | None = None,
    ) -> None:
        super().__init__()
        self.throughput: float | None = None  # The mean, once the run is finished.
        self._speed = SpeedMeter(_WARM_UP_INTERVALS)
        self._train_loss = math.nan  # Of the last log interval.
        self._valid_loss = math.nan  # Of the last validation.
        self._trainer = trainer
        self._progress = trainer.progress
        self._reporter = reporter
        self._record = record
        self._micro_batches_per_epoch = micro_batches_per_epoch
        self._length_is_fixed = length_is_fixed
        self._profiler = profiler or Profiler(None)

        self._compiling_step = trainer.progress.step + 1  # This command's first step.
        self._compiled_at = 0.0
        self._skipped = trainer.read_metrics().skipped
        self._interval_tokens = 0
        self._interval_seconds = 0.0

    def __enter__(self) -> "Monitor":
        epochs = self.total_epochs if self._length_is_fixed else None
        self.enter_context(self._reporter.training(self._progress, epochs))
        self.enter_context(self._profiler)
        return self

    @property
    def total_epochs(self) -> float:
        """The epochs of the whole run, at its present length."""
        steps_left = self._progress.train_steps - self._progress.step
        micro_batches_left = steps_left * self._trainer.train_config.batch_chunk
        micro_batches = self._progress.micro_batches_read + micro_batches_left
        return micro_batches / self._micro_batches_per_epoch

    @property
    def epochs(self) -> float:
        """The epochs so far."""
        return self._progress.micro_batches_read / self._micro_batches_per_epoch

    @contextlib.contextmanager
    def timing_step(self, micro_batches: Sequence[Batch]) -> Iterator[None]:
        """Counts the time and the tokens of the step that the `with` block takes."""
        started = time.perf_counter()
        yield
        step = self._progress.step
        if step == self._compiling_step:
            self._compiled_at = time.monotonic()
        elif step == self._compiling_step + 1:  # Compiling says nothing about the run's speed.
            self._reset_interval()
        own_tokens = sum(batch.labels.size for batch in micro_batches)
        self._interval_tokens += own_tokens * self._trainer.backend.size
        self._interval_seconds += time.perf_counter() - started
        self._profiler.step()
        self._reporter.step_done(self._progress, self._read_status)

    def _read_status(self) -> RunStatus:
        """Returns the run's figures without asking the other ranks, so one rank may call it."""
        started = time.perf_counter()
        metrics = self._trainer.metrics
        loss_sum = float(metrics.loss_sum)  # This waits for the device.
        loss_count = float(metrics.loss_count)
        self._interval_seconds += time.perf_counter() - started

        loss = loss_sum / loss_count if loss_count else math.nan
        throughput = None
        if self._progress.step > self._compiling_step:
            throughput = self._interval_tokens / self._interval_seconds
        return RunStatus(self.epochs, loss, throughput, self._seconds_left())

    def note_stop_signal(self) -> None:
        """Reports that the run will stop after this step."""
        self._reporter.stopping()

    def note_length_is_fixed(self) -> None:
        """Reports the run's length, once the clock will no longer change it."""
        self._length_is_fixed = True
        self._reporter.length_fixed(self._progress.train_steps, self.total_epochs)

    def log_interval(self) -> None:
        """Reports the steps since the last call, and stops a run that has diverged."""
        if not self._interval_tokens:
            return
        started = time.perf_counter()
        metrics = self._trainer.read_metrics(reset_loss=True)  # This waits for the device.
        seconds = self._interval_seconds + time.perf_counter() - started
        step = self._progress.step
        self._speed.add(self._interval_tokens, seconds, compiled=step == self._compiling_step)
        self._train_loss = metrics.loss

        interval = LogInterval(
            step=step,
            learning_rate=self._trainer.learning_rate,
            loss=metrics.loss,
            throughput=self._interval_tokens / seconds,
            newly_skipped=round(metrics.skipped - self._skipped),
            skipped=round(metrics.skipped),
            epochs=self.epochs,
            total_epochs=self.total_epochs if self._length_is_fixed else None,
            seconds_left=self._seconds_left(),
        )
        self._reporter.interval_done(interval)
        figures = {
            "lr": interval.learning_rate,
            "train_loss": metrics.loss,
            "train_perplexity": perplexity(metrics.loss),
            "train_throughput": interval.throughput,
            "grad_norm": metrics.gradient_norm,
            "loss_scale": metrics.loss_scale,
            "skipped_steps": metrics.skipped,
        }
        self._record(step, figures)
        self._skipped = metrics.skipped
        self._reset_interval()
        require_not_diverged(self._trainer, metrics, metrics.loss)

    def note_validation(self, loss: float) -> None:
        """Reports a validation, and notes in the run's progress whether it is the best."""
        progress = self._progress
        self._valid_loss = loss
        if loss < progress.best_loss:
            progress.best_step = progress.step
            progress.best_loss = loss
            progress.validations_since_best = 0
        else:
            progress.validations_since_best += 1
        self._reporter.validated(progress, loss)
        self._record(progress.step, {"valid_loss": loss, "valid_perplexity": perplexity(loss)})

    def note_finished(self) -> None:
        """Reports the mean throughput."""
        self.throughput = self._speed.throughput
        self._reporter.training_done(self._progress, self.epochs, self.throughput)

    def status_for_targets(self, targets: ReportConfig) -> int:
        """Returns the exit status of a finished run, by --target_perplexity and the like."""
        if self.throughput is None:  # An earlier command took the last step.
            return SUCCESS
        config = self._trainer.train_config
        loss = self._valid_loss if config.eval_interval else self._train_loss
        if config.use_best:
            loss = self._progress.best_loss
        return exit_status(targets, loss, self.throughput)

    def _reset_interval(self) -> None:
        self._interval_tokens = 0
        self._interval_seconds = 0.0

    def _seconds_left(self) -> float | None:
        """Returns an estimate that includes validations and saves, or None if it is too early."""
        timed_steps = self._progress.step - self._compiling_step
        if not timed_steps:
            return None
        seconds_per_step = (time.monotonic() - self._compiled_at) / timed_steps
        return seconds_per_step * (self._progress.train_steps - self._progress.step)

"""Everything that a run tells its user, from its first step to its last words.

A run calls the methods of one `Reporter`. This one writes the full log, and terminal_reporter.py
has the one for a run of auto on a terminal. Only rank 0 is heard: the other ranks' logs are silent.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ..checkpoints.description import ValidationScore
from ..config.model_options import ModelConfig
from ..exp_utils import loss_columns, perplexity
from ..nn.weight_specs import count_parameters
from ..system.console import counted, log, nvidia_log, progress_bar
from .step import Progress


class LogInterval(NamedTuple):
    """The state of a run after --log_interval steps."""

    step: int
    learning_rate: float
    loss: float  # The mean over the interval.
    throughput: float  # Tokens per second.
    newly_skipped: int  # Steps of the interval whose gradient was not finite.
    skipped: int  # Such steps in the whole run.
    epochs: float
    total_epochs: float | None  # None while the clock may still change the run's length.
    seconds_left: float | None


class RunStatus(NamedTuple):
    """The state of a run after any step, as one rank sees it. None is a figure not yet known."""

    epochs: float
    loss: float  # The mean since the last log line, or NaN.
    throughput: float | None  # Tokens per second.
    seconds_left: float | None


class Conclusion(NamedTuple):
    """The last words of a finished run. Only a run of auto has more than the first two."""

    score: ValidationScore | None
    verdict: Sequence[str]  # Sentences on the score.
    sample: str = ""
    next_commands: Sequence[str] = ()


class Reporter:
    """Reports a run as log lines. Those that go to `nvidia_log` are NVIDIA's, to the letter.

    Users' programs parse these lines. That is why three of them say "passes" for epochs and
    "updates" for steps, as the manual has documented them.
    """

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None

    def starting(self, backend: str, model: ModelConfig, batch_count: int) -> None:
        """`backend` describes the ranks, their devices and the precision."""
        log.info("Backend: %s", backend)
        nvidia_log.info("n_token %d", model.vocab_size)
        nvidia_log.info("num of batches %d", batch_count)
        nvidia_log.info("#params: %d", count_parameters(model))

    @contextlib.contextmanager
    def training(self, progress: Progress, total_epochs: float | None) -> Iterator[None]:
        """Surrounds the training loop. `total_epochs` is None if the clock will set the length."""
        if total_epochs is not None:
            log.info(f"Training for {progress.train_steps:,} steps ({total_epochs:.2f} epochs).")
        bar = progress_bar("Training", progress.train_steps, initial=progress.step, unit="step")
        with bar as self._bar:
            yield

    def step_done(self, progress: Progress, read_status: Callable[[], RunStatus]) -> None:
        """Follows every step. `read_status` waits for the device, so call it sparingly."""
        assert self._bar is not None
        self._bar.total = progress.train_steps
        self._bar.update()

    def length_fixed(self, train_steps: int, total_epochs: float) -> None:
        log.info(f"The length is settled: {train_steps} updates, {total_epochs:.2f} passes")

    def interval_done(self, interval: LogInterval) -> None:
        """Logs NVIDIA's line for a step, and then how far the run has come."""
        nvidia_log.info(
            f"step {interval.step} | lr {interval.learning_rate:.9f} |"
            f" {loss_columns(interval.loss)}, tok/s {interval.throughput:6.0f}"
        )
        self._log_skipped_steps(interval)
        log.info(_progress_line(interval))

    def _log_skipped_steps(self, interval: LogInterval) -> None:
        if interval.newly_skipped:
            log.info(
                f"Skipped {counted(interval.newly_skipped, 'step')} whose gradients were not"
                f" finite, {interval.skipped} in all."
            )

    def validated(self, progress: Progress, loss: float) -> None:
        is_best = progress.step == progress.best_step
        comparison = (
            "the best so far" if is_best else f"no better than at step {progress.best_step}"
        )
        log.info(
            f"Validation at step {progress.step}: loss {loss:.4f},"
            f" perplexity {perplexity(loss):.2f}, {comparison}"
        )

    def saved(self, prefix: Path) -> None:
        nvidia_log.info("Model saved in path: %s", prefix)

    def stopping(self) -> None:
        """Answers Ctrl-C, and erases the bar, which a second Ctrl-C would leave on the screen."""
        if self._bar is not None:
            # This runs in a signal handler, perhaps in the middle of another write to the terminal.
            with contextlib.suppress(OSError, RuntimeError):
                self._bar.close()
        log.info("Stopping after this step, to save the run. A second Ctrl-C stops without saving.")

    def interrupted(self, step: int, resume_command: str) -> None:
        log.info(f"Stopped at step {step}. The run is saved. To resume it:")
        log.info("  %s", resume_command)

    def training_done(self, progress: Progress, epochs: float, throughput: float) -> None:
        self._log_early_stop(progress)
        nvidia_log.info("Training throughput: %6.0f tok/s", throughput)

    def _log_early_stop(self, progress: Progress) -> None:
        if progress.step < progress.train_steps:
            log.info(
                f"Finished early, at step {progress.step}, after"
                f" {counted(progress.validations_since_best, 'validation')} without an improvement."
            )

    def final_validation_starts(self, tokens: int) -> None:
        log.info(f"Final validation, on {tokens:,} tokens.")

    def conclude(self, conclusion: Conclusion) -> None:
        """Shows the verdict, a sample of the model's text, and what to try next."""
        self._start_conclusion(conclusion.score)
        for sentence in conclusion.verdict:
            log.info("%s", sentence)
        if conclusion.sample:
            self._log_paragraph("A sample of the model's text:", self._quoted(conclusion.sample))
        if conclusion.next_commands:
            self._log_paragraph("To try next:", conclusion.next_commands)

    def _start_conclusion(self, score: ValidationScore | None) -> None:
        if score is None:
            return
        line = (
            f"The best model, after {score.step} updates, needs {score.loss / math.log(2):.2f}"
            " bits a token (`bpc` above) on held-out text"
        )
        if score.bits_per_byte:
            line += f": about {score.bits_per_byte:.3f} bits per byte"
        log.info(f"{line}.")

    def _quoted(self, text: str) -> list[str]:
        return [f"| {line}" for line in text.splitlines()]

    def _log_paragraph(self, heading: str, lines: Sequence[str]) -> None:
        log.info(heading)
        for line in lines:
            log.info("  %s", line)


def _progress_line(interval: LogInterval) -> str:
    line = f"{interval.epochs:.2f}"
    if interval.total_epochs is not None:
        line += f" of {interval.total_epochs:.2f}"
    line += " passes"
    if interval.seconds_left is not None:
        line += f", {tqdm.format_interval(interval.seconds_left)} left"
    return line

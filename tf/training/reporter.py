"""Everything that a run tells its user, from its first step to its last words.

A run calls the methods of one `Reporter`. To show a run in another way, subclass it and return the
subclass from `choose_reporter`. Only rank 0 is heard, because the other ranks' logs are silent.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ..checkpoints.description import ValidationScore
from ..config.model_options import ModelConfig
from ..exp_utils import loss_columns, perplexity
from ..nn.weight_specs import count_parameters
from ..system.console import log, nvidia_log, progress_bar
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


class Conclusion(NamedTuple):
    """The last words of a finished run. Only a run of auto has more than the first two."""

    score: ValidationScore | None
    verdict: Sequence[str]  # Sentences on the score.
    sample: str = ""
    next_commands: Sequence[str] = ()


class Reporter:
    """Reports a run as log lines. The lines that go to `nvidia_log` are NVIDIA's, to the letter."""

    _EPOCHS_WORD = "epochs"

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
            log.info(_length_sentence(progress.train_steps, total_epochs))
        bar = progress_bar("Training", progress.train_steps, initial=progress.step, unit="step")
        with bar as self._bar:
            yield

    def step_done(self, progress: Progress) -> None:
        assert self._bar is not None
        self._bar.total = progress.train_steps
        self._bar.update()

    def length_fixed(self, train_steps: int, total_epochs: float) -> None:
        log.info(_length_sentence(train_steps, total_epochs))

    def interval_done(self, interval: LogInterval) -> None:
        """Logs NVIDIA's line for a step, and then how far the run has come."""
        nvidia_log.info(
            f"step {interval.step} | lr {interval.learning_rate:.9f} |"
            f" {loss_columns(interval.loss)}, tok/s {interval.throughput:6.0f}"
        )
        if interval.newly_skipped:
            log.info(
                f"Skipped {interval.newly_skipped} steps whose gradients were not finite,"
                f" {interval.skipped} in all"
            )
        log.info(self._progress_line(interval))

    def _progress_line(self, interval: LogInterval) -> str:
        line = f"{interval.epochs:.2f}"
        if interval.total_epochs is not None:
            line += f" of {interval.total_epochs:.2f}"
        line += f" {self._EPOCHS_WORD}"
        if interval.seconds_left is not None:
            line += f", {tqdm.format_interval(interval.seconds_left)} left"
        return line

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

    def interrupted(self, step: int, resume_command: str) -> None:
        log.info(f"Stopped at step {step}. To go on:")
        log.info("  %s", resume_command)

    def training_done(self, progress: Progress, throughput: float) -> None:
        if progress.step < progress.train_steps:
            log.info(
                f"Finished early, at step {progress.step}: the last"
                f" {progress.validations_since_best} validations were no better than the best"
            )
        nvidia_log.info("Training throughput: %6.0f tok/s", throughput)

    def final_validation_starts(self, tokens: int) -> None:
        log.info(f"Final validation, on {tokens:,} tokens")

    def conclude(self, conclusion: Conclusion) -> None:
        """Shows the verdict, a sample of the model's text, and what to try next."""
        for sentence in conclusion.verdict:
            log.info("%s", sentence)
        if conclusion.sample:
            log.info("A sample:")
        for line in conclusion.sample.splitlines():
            log.info("  | %s", line)
        if conclusion.next_commands:
            log.info("To try next:")
        for command in conclusion.next_commands:
            log.info("  %s", command)


class RedirectedReporter(Reporter):
    """For a file or a pipe, which programs may parse. Three lines keep their documented wording."""

    _EPOCHS_WORD = "passes"

    def length_fixed(self, train_steps: int, total_epochs: float) -> None:
        log.info(f"The length is settled: {train_steps} updates, {total_epochs:.2f} passes")

    def conclude(self, conclusion: Conclusion) -> None:
        """Starts with the documented line on the score."""
        score = conclusion.score
        if score:
            per_byte = (
                f": about {score.bits_per_byte:.3f} bits per byte" if score.bits_per_byte else ""
            )
            log.info(
                f"The best model, after {score.step} updates, needs {score.loss / math.log(2):.2f}"
                f" bits a token (`bpc` above) on held-out text{per_byte}."
            )
        super().conclude(conclusion)


def choose_reporter() -> Reporter:
    return Reporter() if sys.stderr.isatty() else RedirectedReporter()


def _length_sentence(train_steps: int, total_epochs: float) -> str:
    return f"Training for {train_steps:,} steps ({total_epochs:.2f} epochs)."

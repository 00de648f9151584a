"""Shows a run of auto on a terminal: one progress bar, and then the verdict."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from ..checkpoints.description import ValidationScore
from ..config.model_options import ModelConfig
from ..nn.weight_specs import count_parameters
from ..system.console import log, progress_bar, text_width, wrap
from .reporter import LogInterval, Reporter, RunStatus
from .step import Progress

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"
_FIGURES_WIDTH = 66  # Enough for all of the figures, so that the bar keeps its length.
_SECONDS_BETWEEN_UPDATES = 0.5  # Each update waits for the device, to read the loss.


class TerminalReporter(Reporter):
    """Replaces the log lines with a progress bar that has all of their main figures.

    `bits_per_byte_of_a_nat` converts a loss of "train" or "valid". Where the tokens do not stand
    for exact bytes, it is empty, and all losses are shown in bits per token.
    """

    def __init__(self, bits_per_byte_of_a_nat: Mapping[str, float]) -> None:
        super().__init__()
        self._unit = "bits per byte" if bits_per_byte_of_a_nat else "bits per token"
        self._units_in_a_nat = bits_per_byte_of_a_nat
        self._updated_at = -math.inf

    def starting(self, backend: str, model: ModelConfig, batch_count: int) -> None:
        log.info(f"Model: {count_parameters(model):,} parameters.")
        log.info(f"Backend: {backend}.")

    @contextlib.contextmanager
    def training(self, progress: Progress, total_epochs: float | None) -> Iterator[None]:
        log.info("")
        log.info(f"Training. Losses are in {self._unit}, and lower is better. Ctrl-C saves.")
        with progress_bar(
            "compiling the model".ljust(_FIGURES_WIDTH),
            progress.train_steps,
            initial=progress.step,
            bar_format=_BAR_FORMAT,
        ) as self._bar:
            yield

    def step_done(self, progress: Progress, read_status: Callable[[], RunStatus]) -> None:
        assert self._bar is not None
        if self._bar.disable or time.monotonic() - self._updated_at < _SECONDS_BETWEEN_UPDATES:
            return
        self._bar.total = progress.train_steps
        self._bar.n = progress.step
        self._bar.set_description_str(self._figures(read_status(), progress.best_loss))
        self._updated_at = time.monotonic()

    def _figures(self, status: RunStatus, best_loss: float) -> str:
        """Returns the text beside the bar, without the figures that are not known yet."""
        figures = [f"epoch {status.epochs:.2f}"]
        if math.isfinite(status.loss):
            figures.append(f"loss {self._in_unit(status.loss, 'train'):.3f}")
        if math.isfinite(best_loss):
            figures.append(f"best valid {self._in_unit(best_loss, 'valid'):.3f}")
        if status.throughput is not None:
            figures.append(f"{tqdm.format_sizeof(status.throughput)} tok/s")
        if status.seconds_left is not None:
            figures.append(f"{tqdm.format_interval(status.seconds_left)} left")
        return ", ".join(figures).ljust(_FIGURES_WIDTH)

    def _in_unit(self, loss: float, split: str) -> float:
        return loss * self._units_in_a_nat.get(split, 1 / math.log(2))

    def length_fixed(self, train_steps: int, total_epochs: float) -> None:
        """Says nothing, because the bar shows how much is left."""

    def interval_done(self, interval: LogInterval) -> None:
        self._log_skipped_steps(interval)

    def validated(self, progress: Progress, loss: float) -> None:
        self._updated_at = -math.inf  # The next step shows the result.

    def saved(self, prefix: Path) -> None:
        """Says nothing, because a run saves after every validation that is the best so far."""

    def training_done(self, progress: Progress, epochs: float, throughput: float) -> None:
        self._log_early_stop(progress)
        log.info(
            f"Trained for {progress.step:,} steps ({epochs:.2f} epochs),"
            f" at {throughput:,.0f} tokens per second."
        )

    def final_validation_starts(self, tokens: int) -> None:
        log.info(f"Scoring {tokens:,} tokens of the valid split.")

    def _start_conclusion(self, score: ValidationScore | None) -> None:
        log.info("")

    def _quoted(self, text: str) -> list[str]:
        width = max(text_width(sys.stderr) - len("  | "), 1)
        wrapped = [wrap(line, width) for line in text.splitlines()]
        return super()._quoted("\n".join(wrapped))

    def _log_paragraph(self, heading: str, lines: Sequence[str]) -> None:
        log.info("")
        super()._log_paragraph(heading, lines)

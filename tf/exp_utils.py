"""Measures and reports an experiment, in the formats of NVIDIA's release, which users parse."""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from .config.command_settings import ReportConfig
from .system.console import log
from .system.exit_status import MISSED_TARGET, SUCCESS

Row = dict[str, Any]  # One line of a report.
REPORT_PREFIX = "DLLL "
_UNITS = {
    "eval_avg_latency": "ms",
    "eval_ppl": None,
    "eval_avg_throughput": "tokens/s",
    "train_throughput": "tokens/s",
}
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this.
_PROFILED_STEPS = 3


def perplexity(loss: float) -> float:
    """Returns the perplexity for a mean loss in nats."""
    return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)


def loss_columns(loss: float) -> str:
    """Returns the loss, the perplexity and the bits per token, as a log line shows them."""
    return f"loss {loss:.2f} | pplx {perplexity(loss):7.2f}, bpc {loss / math.log(2):7.4f}"


class SpeedMeter:
    """Collects the tokens and seconds of successive intervals, such as batches or log intervals.

    The results leave out the first `warm_up` intervals, unless there are no others.
    """

    def __init__(self, warm_up: int) -> None:
        self._warm_up = warm_up
        self._first_interval_compiled = False
        self._tokens: list[int] = []
        self._seconds: list[float] = []

    def add(self, tokens: int, seconds: float, *, compiled: bool = False) -> None:
        """Adds an interval. `compiled` marks a first interval that was spent compiling."""
        self._first_interval_compiled |= compiled
        self._tokens.append(tokens)
        self._seconds.append(seconds)

    @property
    def seconds(self) -> list[float]:
        """The duration of each interval that counts."""
        return self._seconds[self._skipped_intervals() :]

    @property
    def throughput(self) -> float:
        """Tokens per second, over the intervals that count."""
        return sum(self._tokens[self._skipped_intervals() :]) / sum(self.seconds)

    def _skipped_intervals(self) -> int:
        intervals = len(self._seconds)
        if intervals > self._warm_up:
            return self._warm_up
        if intervals > 1 and self._first_interval_compiled:
            return 1
        return 0


class Profiler(contextlib.ExitStack):
    """Writes a trace for TensorBoard into `folder`, or does nothing if `folder` is None.

    Use it in a `with` block, and call `step` after each step. The first step compiles, so the trace
    covers the three steps after it.
    """

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._steps = 0

    def step(self) -> None:
        """Counts a finished step, and starts or ends the trace when that is due."""
        self._steps += 1
        if self._folder and self._steps == 1:
            import tensorflow as tf

            self.callback(log.info, "Trace written. See: tensorboard --logdir %s", self._folder)
            self.enter_context(tf.profiler.experimental.Profile(str(self._folder)))
        elif self._steps == 1 + _PROFILED_STEPS:
            self.close()


class Report:
    """The file of --raport_file, in the format of NVIDIA's dllogger: a JSON object on each line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start_time = time.time()

    def begin(self, rows: Sequence[Row] = ()) -> None:
        """Starts the file afresh. `rows` are the earlier rows of a run that is resumed."""
        metadata = [
            self._new_row("METADATA", metric=metric, metadata={"unit": unit})
            for metric, unit in _UNITS.items()
        ]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # The file is written in place, not replaced, because it may be /dev/null or a pipe.
        self._write([*metadata, *rows], mode="w")

    def log(self, step: int | None, data: Mapping[str, float]) -> Row:
        """Appends and returns the row of a step, or a summary row if `step` is None."""
        # JSON has no NaN or infinity.
        finite = {key: value if math.isfinite(value) else None for key, value in data.items()}
        row = self._new_row("LOG", step=[] if step is None else step, data=finite)
        with warning_if_unwritable(self.path):
            self._write([row], mode="a")
        return row

    def _new_row(self, kind: str, **fields: Any) -> Row:
        now = time.time()
        return {
            "timestamp": str(now),
            "datetime": str(datetime.fromtimestamp(now)),
            "elapsedtime": str(now - self._start_time),
            "type": kind,
            **fields,
        }

    def _write(self, rows: Sequence[Row], mode: str) -> None:
        with self.path.open(mode, encoding="utf-8", newline="\n") as file:
            file.writelines(f"{REPORT_PREFIX}{json.dumps(row)}\n" for row in rows)


@contextlib.contextmanager
def warning_if_unwritable(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a warning, so that a lost log does not end a run."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot write to %s: %s", path, error.strerror)


def exit_status(targets: ReportConfig, loss: float, throughput: float | None) -> int:
    """Returns MISSED_TARGET, and logs why, if a result misses its target. Otherwise returns 0."""
    misses = []
    # A perplexity of NaN must count as a miss, so this does not test for "greater than".
    if targets.target_perplexity and not perplexity(loss) <= targets.target_perplexity:
        misses.append(f"perplexity {perplexity(loss):.2f} is above {targets.target_perplexity:g}")
    if targets.target_throughput and throughput and throughput < targets.target_throughput:
        misses.append(f"{throughput:.0f} tok/s is below {targets.target_throughput:g}")
    if not misses:
        return SUCCESS
    log.error("Target missed: %s", "; ".join(misses))
    return MISSED_TARGET

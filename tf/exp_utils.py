"""The original's log lines and report, which users' parsers depend on, and meters of speed."""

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

Row = dict[str, Any]
REPORT_PREFIX = "DLLL "
MISSED_TARGET = 3  # An exit status.
_UNITS = {"eval_avg_latency": "ms", "eval_ppl": None}
_UNITS |= dict.fromkeys(["eval_avg_throughput", "train_throughput"], "tokens/s")


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def loss_columns(loss: float) -> str:
    return f"loss {loss:.2f} | pplx {perplexity(loss):7.2f}, bpc {loss / math.log(2):7.4f}"


class SpeedMeter:
    """Tokens and seconds, interval by interval. Figures leave out the first `warm_up` of them."""

    def __init__(self, warm_up: int) -> None:
        self._warm_up, self._least = warm_up, 0
        self._tokens: list[int] = []
        self._seconds: list[float] = []

    def add(self, tokens: int, seconds: float, *, compiled: bool = False) -> None:
        """An interval that `compiled` counts only while there is no other."""
        self._least = max(self._least, compiled)
        self._tokens.append(tokens)
        self._seconds.append(seconds)

    @property
    def seconds(self) -> list[float]:
        return self._seconds[self._warm_up :] or self._seconds[self._least :] or self._seconds

    @property
    def throughput(self) -> float:
        return sum(self._tokens[-len(self.seconds) :]) / sum(self.seconds)


class Profiler(contextlib.ExitStack):
    """Traces three steps after the first, if it has a folder. Call `step` after each step."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder, self._steps = folder, 0

    def step(self) -> None:
        self._steps += 1
        if self._folder and self._steps == 1:
            import tensorflow as tf

            self.callback(log.info, "Trace written. See: tensorboard --logdir %s", self._folder)
            self.enter_context(tf.profiler.experimental.Profile(str(self._folder)))
        elif self._steps == 4:
            self.close()


class Report:
    """A file in the format of NVIDIA's dllogger."""

    def __init__(self, path: Path) -> None:
        self.path, self._start = path, time.time()

    def begin(self, rows: Sequence[Row] = ()) -> None:
        """Starts the file afresh, with the `rows` of a run that is resumed."""
        units = [self._row("METADATA", metric=m, metadata={"unit": u}) for m, u in _UNITS.items()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write("w", *units, *rows)  # Not replaced in one step, as it may be /dev/null.

    def log(self, step: int | None, data: Mapping[str, float]) -> Row:
        """Adds a row for a step, or with None a summary."""
        finite = {key: value if math.isfinite(value) else None for key, value in data.items()}
        row = self._row("LOG", step=[] if step is None else step, data=finite)
        with warning_if_unwritable(self.path):
            self._write("a", row)
        return row

    def _row(self, kind: str, **fields: Any) -> Row:
        times = {"timestamp": (now := time.time()), "datetime": datetime.fromtimestamp(now)}
        times["elapsedtime"] = now - self._start
        return {**{name: str(value) for name, value in times.items()}, "type": kind, **fields}

    def _write(self, mode: str, *rows: Row) -> None:
        with self.path.open(mode) as file:
            file.writelines(f"{REPORT_PREFIX}{json.dumps(row)}\n" for row in rows)


@contextlib.contextmanager
def warning_if_unwritable(path: Path) -> Iterator[None]:
    """Figures that cannot be written are no reason to lose the work since the last checkpoint."""
    try:
        yield
    except OSError as error:
        log.warning("Cannot write to %s: %s", path, error.strerror)


def exit_status(targets: ReportConfig, loss: float, throughput: float | None) -> int:
    missed = []
    if targets.target_perplexity and not perplexity(loss) <= targets.target_perplexity:
        missed.append(f"perplexity {perplexity(loss):.2f} is above {targets.target_perplexity:g}")
    if targets.target_throughput and throughput and throughput < targets.target_throughput:
        missed.append(f"{throughput:.0f} tok/s is below {targets.target_throughput:g}")
    if missed:
        log.error("Target missed: %s", "; ".join(missed))
    return MISSED_TARGET if missed else 0

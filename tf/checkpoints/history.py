"""history.json: a run's figures over time, as rows in the format of its report."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..compat.model_formats import HISTORY_FORMAT, history_rows
from ..exp_utils import Row
from ..system.files import write_text

# Each row has a line of its own between these two, so that a row can be added in place.
_START = f'{{"format_version": {HISTORY_FORMAT.version}, "rows": ['
_END = "\n]}\n"


class CurvePoint(NamedTuple):
    step: int
    minutes: float  # Of training until then, without the pauses before resumes.
    value: float


def read_history(path: Path) -> list[Row]:
    """Returns the valid rows of a history, and none if the file is missing."""
    if not path.is_file():
        return []
    rows = history_rows(path.read_text(encoding="utf-8", errors="replace"), path)
    return [row for row in rows if _is_valid(row)]


def write_history(path: Path, rows: Sequence[Row]) -> None:
    """Replaces the history with `rows`."""
    write_text(path, _START + ",".join(f"\n{json.dumps(row)}" for row in rows) + _END)


def append_to_history(path: Path, row: Row) -> None:
    """Adds a row to a file that `write_history` wrote, and leaves it as valid JSON."""
    with path.open("r+b") as file:
        position = file.seek(-len(_END), os.SEEK_END)
        separator = "" if position == len(_START) else ","
        file.write(f"{separator}\n{json.dumps(row)}{_END}".encode())


def curve(history: Sequence[Row], figure: str) -> list[CurvePoint]:
    """Returns the values of one figure, such as "valid_loss"."""
    points = []
    seconds = 0.0
    previous_time = 0.0
    for row in history:
        # The first row after a resume counts only the time since that command started.
        time = float(row["timestamp"])
        seconds += max(0, min(time - previous_time, float(row["elapsedtime"])))
        previous_time = time
        value = row["data"].get(figure)
        if isinstance(value, float):
            points.append(CurvePoint(row["step"], seconds / 60, value))
    return points


def _is_valid(row: Any) -> bool:
    try:
        has_times = math.isfinite(float(row["timestamp"]) + float(row["elapsedtime"]))
        return has_times and type(row["step"]) is int and isinstance(row["data"], dict)
    except (KeyError, TypeError, ValueError, OverflowError):
        return False

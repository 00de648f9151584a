"""A run's figures over time: for the report, for TensorBoard, and in the folder's history.json."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter

from .. import migrate
from ..checkpoints.folder import HISTORY
from ..exp_utils import Report, Row, warning_if_unwritable
from ..files import write_text

Event, SessionLog, Summary = tf.compat.v1.Event, tf.compat.v1.SessionLog, tf.compat.v1.Summary
_START, _END = f'{{"format_version": {migrate.VERSIONS["history"]}, "rows": [', "\n]}\n"


def read_history(folder: Path, step: int) -> list[Row]:
    """The rows up to `step`. Later ones are those of updates that were never saved."""
    file, rows = folder / HISTORY, []
    text = file.read_text("utf-8", "replace") if file.is_file() else ""
    try:
        rows = list(migrate.current("history", json.loads(text), file, "Delete it.")["rows"])
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        for line in text.splitlines():  # Whatever else became of the file, each row has its line.
            with contextlib.suppress(ValueError, RecursionError):
                rows.append(json.loads(line[line.index("{") :].rstrip(",")))
    rows = [row for row in rows if isinstance(row, dict) and type(row.get("step")) is int]
    return [row for row in rows if row["step"] <= step]


class Curves:
    """Goes on after `rows`, which end at `step`. history.json is valid JSON after each addition."""

    def __init__(self, folder: Path, report: Report, rows: list[Row], step: int) -> None:
        # Other commands overwrite the report, so the folder has its own copy of the rows.
        self._report, self._history, self._is_empty = report, folder / HISTORY, not rows
        self._events = folder / f"events.out.tfevents.{time.time():.6f}"
        report.begin(rows)
        write_text(self._history, _START + ",".join(f"\n{json.dumps(row)}" for row in rows) + _END)
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        row, comma = self._report.log(step, figures), "" if self._is_empty else ","
        with warning_if_unwritable(self._history), self._history.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write(f"{comma}\n{json.dumps(row)}{_END}".encode())
        self._is_empty = False
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def _add_event(self, **fields: object) -> None:
        with warning_if_unwritable(self._events), self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

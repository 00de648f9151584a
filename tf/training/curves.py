"""A run's figures over time: for the report, for TensorBoard, and in the folder's history.json."""

import json
import os
import time
from collections.abc import Mapping

import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter

from ..checkpoints.model_folder import HISTORY, ModelFolder
from ..compat.model_formats import HISTORY_FORMAT
from ..exp_utils import Report, warning_if_unwritable
from ..system.files import write_text

Event, SessionLog, Summary = tf.compat.v1.Event, tf.compat.v1.SessionLog, tf.compat.v1.Summary
_START, _END = f'{{"format_version": {HISTORY_FORMAT.version}, "rows": [', "\n]}\n"


class Curves:
    """Other commands overwrite the report, so the folder has its own copy of the rows."""

    def __init__(self, folder: ModelFolder, report: Report, rates: dict[str, float]) -> None:
        self._folder, self.report, self.bits_for_a_nat = folder, report, rates
        self._history = folder.path / HISTORY
        self._events = folder.path / f"events.out.tfevents.{time.time():.6f}"

    def begin(self, step: int) -> None:
        """Keeps the rows up to `step`."""
        self.report.begin(rows := self._folder.history(step))
        write_text(self._history, _START + ",".join(f"\n{json.dumps(row)}" for row in rows) + _END)
        self._is_empty = not rows
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        """Leaves history.json as valid JSON."""
        for split, rate in self.bits_for_a_nat.items():
            if (loss := figures.get(f"{split}_loss")) is not None:
                figures = {**figures, f"{split}_bits_per_byte": loss * rate}
        row, comma = self.report.log(step, figures), "" if self._is_empty else ","
        with warning_if_unwritable(self._history), self._history.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write(f"{comma}\n{json.dumps(row)}{_END}".encode())
        self._is_empty = False
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def _add_event(self, **fields: object) -> None:
        with warning_if_unwritable(self._events), self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

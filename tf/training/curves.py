"""Records a run's figures over time: in the report, in history.json, and for TensorBoard."""

import time
from collections.abc import Mapping

import tensorflow as tf
from tensorboard.summary.writer.record_writer import RecordWriter

from ..checkpoints.history import append_to_history, write_history
from ..checkpoints.model_folder import HISTORY, ModelFolder
from ..exp_utils import Report, warning_if_unwritable

Event = tf.compat.v1.Event
SessionLog = tf.compat.v1.SessionLog
Summary = tf.compat.v1.Summary


class Curves:
    """Writes each step's figures to all three. Only rank 0 has one.

    Other commands overwrite the report, which is why the model folder has its own copy of the rows.
    `bits_per_byte_of_a_nat` converts a loss of "train" or "valid", where that is possible.
    """

    def __init__(
        self, folder: ModelFolder, report: Report, bits_per_byte_of_a_nat: Mapping[str, float]
    ) -> None:
        self._folder = folder
        self._report = report
        self._bits_per_byte_of_a_nat = bits_per_byte_of_a_nat
        self._history_path = folder.path / HISTORY
        self._events_path = folder.path / f"events.out.tfevents.{time.time():.6f}"

    def begin(self, step: int) -> None:
        """Continues the curves after `step`, and drops what a killed run recorded beyond it."""
        rows = self._folder.history(step)
        self._report.begin(rows)
        write_history(self._history_path, rows)
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        """Records the figures of one step, such as {"valid_loss": 3.2}."""
        figures = dict(figures)
        for split, factor in self._bits_per_byte_of_a_nat.items():
            if f"{split}_loss" in figures:
                figures[f"{split}_bits_per_byte"] = figures[f"{split}_loss"] * factor

        row = self._report.log(step, figures)
        with warning_if_unwritable(self._history_path):
            append_to_history(self._history_path, row)
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def add_summary(self, figures: Mapping[str, float]) -> None:
        """Adds the report's last row, which belongs to no step."""
        self._report.log(None, figures)

    def _add_event(self, **fields: object) -> None:
        event = Event(wall_time=time.time(), **fields)
        with warning_if_unwritable(self._events_path), self._events_path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

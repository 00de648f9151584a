"""Fits the length of a run to --minutes, by the speed that the run really has.

The learning rate of auto rises, stays at its peak, and then falls during a cooldown. Until the
cooldown, it does not depend on the run's length. So the length can be corrected until then, and the
run is still, bit for bit, the one that its final length would have given from the start.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..distributed.backend import on_first_rank
from .step import Trainer

CLOSING_SECONDS = 3  # For the last periodic validation and save, the sample, and the exit.
_FIRST_CHECK = 2  # The first step compiles, so timing starts after the second.
_FEWEST_TIMED_STEPS = 4
_CHECK_INTERVAL_GROWTH = 1.3
_LEAST_TRAINING_FRACTION = 1 / 3  # Of the minutes, however long the rest takes.
_FEWEST_SECONDS_BETWEEN_VALIDATIONS = 15  # If time is short. A validation and a save take about 1.


class TimeBudget(NamedTuple):
    """What the length of a run, or of its extension, must fit."""

    started: float  # The time.time() of the command's start.
    minutes: float
    warmup_steps: int
    cooldown: float
    max_steps: float = math.inf  # From --max_passes.
    final_validation_steps: float = 0  # The final validation takes as long as this many steps.
    # Those of "log_interval" and "eval_interval" that auto has chosen for the length it expected.
    planned_intervals: Sequence[str] = ()


class Pacer:
    """Corrects `trainer.progress.train_steps` at growing intervals, until the cooldown is near.

    `record_flags` stores the flags that it changes, so that a resume has them. Within this class,
    steps count from the one at which the budget starts.
    """

    def __init__(
        self, trainer: Trainer, budget: TimeBudget, record_flags: Callable[[dict[str, int]], None]
    ) -> None:
        self._trainer = trainer
        self._budget = budget
        self._record_flags = record_flags
        self._first_step = trainer.progress.step
        self._planned = trainer.train_config
        self._times: dict[int, float] = {}  # The time of each check, by its step.
        self._next_check = _FIRST_CHECK

    def after_step(self, on_last_change: Callable[[], None]) -> None:
        """Sets the run's length by the clock of rank 0, if a check is due.

        Every rank must call this. It calls `on_last_change` once the length will not change again.
        """
        progress = self._trainer.progress
        done = progress.step - self._first_step
        if done != self._next_check or progress.step == progress.train_steps:
            return
        self._trainer.read_metrics()  # This waits for the device to finish its steps.
        flags = on_first_rank(self._trainer.backend, self._choose_flags)
        self._trainer.train_config = dataclasses.replace(self._trainer.train_config, **flags)
        progress.train_steps = flags["train_steps"]

        length = progress.train_steps - self._first_step
        self._next_check = min(math.ceil(done * _CHECK_INTERVAL_GROWTH), self._last_check(length))
        if self._next_check <= done:
            on_last_change()

    def _last_check(self, length: int) -> int:
        """Returns the last step whose learning rate does not depend on the length."""
        if self._budget.cooldown:
            return math.floor(length * (1 - self._budget.cooldown))
        return self._budget.warmup_steps  # A cosine starts to fall at once.

    def _choose_flags(self) -> dict[str, int]:
        """Returns and records the new --train_steps, and the intervals that go with it."""
        progress = self._trainer.progress
        done = progress.step - self._first_step
        self._times[done] = time.time()
        if done < _FEWEST_TIMED_STEPS:
            return {"train_steps": progress.train_steps}

        budget = self._budget
        fitting = min(self._steps_in_time(done), budget.max_steps)
        # The cooldown must start after the warm-up, and not in the past.
        shortest = max(done, budget.warmup_steps) / (1 - budget.cooldown) + 1e-6
        length = math.ceil(max(fitting, shortest))
        flags = {"train_steps": self._first_step + length, **self._intervals(done, length)}
        self._record_flags(flags)
        return flags

    def _intervals(self, done: int, length: int) -> dict[str, int]:
        """Stretches auto's intervals for a run that is longer than planned.

        Otherwise such a run would spend much of its time on validations and saves.
        """
        growth = max(1, length / self._planned.train_steps)
        intervals = {
            name: math.ceil(getattr(self._planned, name) * growth)
            for name in self._budget.planned_intervals
        }
        is_short_of_time = length < self._budget.max_steps
        if "eval_interval" in intervals and is_short_of_time:
            fewest = math.ceil(_FEWEST_SECONDS_BETWEEN_VALIDATIONS * self._steps_per_second(done))
            intervals["eval_interval"] = max(intervals["eval_interval"], fewest)
        return intervals

    def _steps_in_time(self, done: int) -> float:
        """Returns the length at which the whole command ends on time."""
        budget = self._budget
        seconds = 60 * budget.minutes
        speed = self._steps_per_second(done)
        closing_seconds = CLOSING_SECONDS + budget.final_validation_steps / speed
        deadline = budget.started + seconds - closing_seconds
        earliest_end = self._times[_FIRST_CHECK] + _LEAST_TRAINING_FRACTION * seconds
        return done + (max(deadline, earliest_end) - self._times[done]) * speed

    def _steps_per_second(self, done: int) -> float:
        """Returns the speed over about the last two thirds of the steps, with their validations."""
        since = max((step for step in self._times if 3 * step <= done), default=_FIRST_CHECK)
        return (done - since) / max(self._times[done] - self._times[since], 1e-6)

"""Fits a run's length to the clock."""

import math
import time

_CLOSING_SECONDS = 5  # The last validation and save, and the sample.


class Pacer:
    """Fits a run's length to its `minutes`, by the speed that it really has.

    The length moves only while the rate does not depend on it, up to the cooldown. So the run is,
    to the bit, the one that its last length would have given, and so is a resumed one. Steps count
    from `first`; `longest` is the most that the text is worth.
    """

    def __init__(
        self,
        started: float,
        minutes: float,
        first: int,
        warm_up: int,
        cooldown: float,
        longest: float,
    ) -> None:
        self._seconds, self._first, self._longest = 60 * minutes, first, longest
        self._warm_up, self._cooldown = warm_up, cooldown
        self._deadline = started + self._seconds - _CLOSING_SECONDS
        self._marks: list[tuple[int, float]] = []
        self.due: int | None = first + 2  # The next step to look at the clock. None once settled.

    def length(self, step: int, planned: int) -> int:
        done, now = step - self._first, time.time()
        self._marks.append((done, now))
        if done < 4:
            return planned
        # Over the last two thirds or so, which leaves out what was compiled at first.
        since, then = ([m for m in self._marks if 3 * m[0] <= done] or self._marks[:1])[-1]
        # However long the start took, a third of the time is left for training.
        deadline = max(self._deadline, self._marks[0][1] + self._seconds / 3)
        fitting = done + (deadline - now) * (done - since) / max(now - then, 1e-6)
        shortest = max(done, self._warm_up) / (1 - self._cooldown) + 1e-6
        return self._first + math.ceil(max(min(fitting, self._longest), shortest))

    def move_on(self, step: int, length: int) -> None:
        done, steps = step - self._first, length - self._first
        flat = math.floor(steps * (1 - self._cooldown)) if self._cooldown else self._warm_up
        due = min(math.ceil(done * 1.3), flat)
        self.due = self._first + due if due > done else None

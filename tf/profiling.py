"""--profile: a trace of a few steps, after those that compile."""

from pathlib import Path

import tensorflow as tf

from .console import log

_SKIPPED_STEPS, _TRACED_STEPS = 1, 3


class Profiler:
    """Does nothing without a folder. Call `step` after each step."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._steps = 0
        self._running = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.stop()

    def step(self) -> None:
        self._steps += 1
        if self._folder and self._steps == _SKIPPED_STEPS:
            tf.profiler.experimental.start(str(self._folder))
            self._running = True
        elif self._steps == _SKIPPED_STEPS + _TRACED_STEPS:
            self.stop()

    def stop(self) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()
            log.info("Trace written. Open it with: tensorboard --logdir %s", self._folder)

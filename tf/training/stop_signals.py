"""Lets Ctrl-C, SIGTERM and SIGHUP stop a run after its current step, on all ranks together."""

import contextlib
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..distributed.backend import DistributedBackend
from ..system.signals import on_stop_signal


class Requests(NamedTuple):
    """What any of the ranks has asked for during a step."""

    stop_signal: int  # The signal's number, or 0 for none.
    save: bool


class StopSignals(contextlib.ExitStack):
    """Catches the signals during a `with` block, and calls `on_signal` for each.

    After the first signal, Ctrl-C ends the run at once.
    """

    def __init__(self, backend: DistributedBackend, on_signal: Callable[[], None]) -> None:
        super().__init__()
        self._backend = backend
        self._on_signal = on_signal
        self._first_signal = 0

    def __enter__(self) -> "StopSignals":
        self.enter_context(on_stop_signal(self._note))
        return self

    def _note(self, number: int) -> None:
        self._first_signal = self._first_signal or number
        # A notebook or a Python prompt must outlive its run, so it gets a KeyboardInterrupt.
        is_interactive = hasattr(sys, "ps1")
        at_once = signal.default_int_handler if is_interactive else signal.SIG_DFL
        signal.signal(signal.SIGINT, at_once)
        self._on_signal()

    def exchange(self, *, wants_to_save: bool) -> Requests:
        """Returns the same requests on every rank, which must all call this after each step.

        Each rank has its own signals and its own clock, but all must save at the same step. One
        exchange carries both requests. Of several signals, that of the lowest rank counts.
        """
        own = np.array([self._first_signal, wants_to_save], np.int64)
        signals, saves = self._backend.gather(own).T
        received = signals[signals != 0]
        return Requests(int(received[0]) if received.size else 0, bool(saves.any()))

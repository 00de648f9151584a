"""Hears the signals to stop, and runs the ranks of one machine as processes that stop together."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

LOST_PEER = 75
"""The exit status of a rank that stopped only because another did (EX_TEMPFAIL)."""

_GRACE_SECONDS = 10
_LINES_SHOWN = 100  # A native abort gives its cause first, and then a long stack.
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` for Ctrl-C, SIGTERM and SIGHUP. Only the main thread can hear them."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run goes on.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()

    def handler(number: int, _frame: object) -> None:
        _discard_dead_outputs()
        handle(number)

    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


def _discard_dead_outputs() -> None:
    """Writing to a terminal that has hung up is an error, which must not cost the save."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)  # A hang-up is reported without being asked for.
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _Rank(subprocess.Popen[bytes]):
    """A child that dies with us. Its `messages` go to that file, or else to the terminal."""

    def __init__(
        self, command: Sequence[str], own: Mapping[str, str], rank: int, messages: IO[bytes] | None
    ) -> None:
        self.rank, self.messages = rank, messages
        prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Linux only.

        def detach() -> None:
            os.setpgrp()  # Out of the terminal's reach, so that Ctrl-C arrives once, through us.
            if prctl:
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value)

        env, nothing = {**os.environ, **own}, subprocess.DEVNULL
        super().__init__(command, env=env, stdin=nothing, stderr=messages, preexec_fn=detach)


def run_ranks(command: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> int:
    """Runs `command` once per rank and returns the run's exit status.

    The first rank keeps the terminal. Another's messages are shown only if it ended the run.
    """
    ranks: list[_Rank] = []
    received: list[int] = []

    def forward(number: int) -> None:
        """A second Ctrl-C kills. Schedulers and `timeout` repeat SIGTERM, which means nothing."""
        if not received or number == signal.SIGINT:
            for rank in ranks:
                rank.send_signal(signal.SIGKILL if received else number)
        received.append(number)

    with contextlib.ExitStack() as stack:
        for number, environment in environments.items():
            messages = stack.enter_context(tempfile.TemporaryFile()) if ranks else None
            ranks.append(stack.enter_context(_Rank(command, environment, number, messages)))
            stack.callback(ranks[-1].kill)
        with on_stop_signal(forward):
            failed = _wait(ranks)
        # A rank may have an error of its own after a signal: a save can fail.
        if failed and received and all(rank.returncode != 1 for rank in failed):
            return 128 + received[0]
        return _explain(failed) if failed else 0


def _wait(ranks: Sequence[_Rank]) -> list[_Rank]:
    """Returns the ranks that failed, in that order. After a failure, time is short."""
    failed: list[_Rank] = []
    running, deadline = list(ranks), float("inf")
    while running and time.monotonic() < deadline:
        time.sleep(0.1)
        for rank in [rank for rank in running if rank.poll() is not None]:
            running.remove(rank)
            if rank.returncode:
                failed.append(rank)
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed


def _explain(failed: Sequence[_Rank]) -> int:
    """Names the rank that ended the run, unless the terminal already shows why."""
    causes = [rank for rank in failed if rank.returncode != LOST_PEER] or failed
    cause = next((rank for rank in causes if rank.messages is None), causes[0])
    if cause.messages:
        cause.messages.seek(0)
        for line in cause.messages.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:]:
            print(f"[rank {cause.rank}] {line}", file=sys.stderr)
    if (status := cause.returncode) < 0:
        hint = " The machine may have run out of memory." if -status == signal.SIGKILL else ""
        name = signal.Signals(-status).name
        print(f"Error: rank {cause.rank} was ended by {name}.{hint}", file=sys.stderr)
    return 128 - status if status < 0 else status

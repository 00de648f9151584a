"""Hears the signals to stop, and runs the ranks of one machine as processes that stop together."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

from ..system.console import log

LOST_PEER = 75  # The exit status of a rank that stopped only because another did.
_GRACE_SECONDS = 10
_LINES_SHOWN = 100  # A native abort gives its cause first, and then a long stack.
_prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)  # Linux only.


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` for Ctrl-C, SIGTERM and SIGHUP. Only the main thread can hear them."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (not nohup)
    with contextlib.ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            before = signal.signal(number, lambda heard, _: handle(heard))
            stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield


def _detach() -> None:
    os.setpgrp()  # Out of the terminal's reach, so that Ctrl-C arrives once, through us.
    _prctl(1, signal.SIGKILL.value)  # PR_SET_PDEATHSIG: a rank dies with us.


def run_ranks(command: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> int:
    """Runs `command` once per rank and returns the run's exit status.

    The first rank keeps the terminal. Another's messages are shown only if it ended the run.
    """
    ranks: dict[int, subprocess.Popen[Any]] = {}
    messages: dict[int, IO[bytes]] = {}
    received: list[int] = []

    def forward(number: int) -> None:
        """A second Ctrl-C kills. Schedulers and `timeout` repeat SIGTERM, which means nothing."""
        if not received or number == signal.SIGINT:
            for process in ranks.values():
                process.send_signal(signal.SIGKILL if received else number)
        received.append(number)

    with contextlib.ExitStack() as stack:
        start = functools.partial(subprocess.Popen, stdin=subprocess.DEVNULL, preexec_fn=_detach)
        for rank, own in environments.items():
            if ranks:
                messages[rank] = stack.enter_context(tempfile.TemporaryFile())
            ranks[rank] = start(command, env={**os.environ, **own}, stderr=messages.get(rank))
            stack.callback(stack.enter_context(ranks[rank]).kill)
        with on_stop_signal(forward):
            failed = _wait(ranks)
        if failed and received and 1 not in failed.values():  # After a signal, a save can fail.
            return 128 + received[0]
        return _explain(failed, messages) if failed else 0


def _wait(ranks: Mapping[int, subprocess.Popen[Any]]) -> dict[int, int]:
    """The statuses of the ranks that failed, in that order. After a failure, time is short."""
    failed: dict[int, int] = {}
    deadline = float("inf")
    while True:
        statuses = {rank: process.poll() for rank, process in ranks.items()}
        failed |= {rank: status for rank, status in statuses.items() if status}
        if None not in statuses.values() or time.monotonic() > deadline:
            return failed
        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS) if failed else deadline
        time.sleep(0.1)


def _explain(failed: Mapping[int, int], messages: Mapping[int, IO[bytes]]) -> int:
    """Names the rank that ended the run, unless the terminal already shows why."""
    rank = min(failed, key=lambda rank: (failed[rank] == LOST_PEER, rank in messages))
    if file := messages.get(rank):
        file.seek(0)
        for line in file.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:]:
            log.error(f"[rank {rank}] {line}")
    if (status := failed[rank]) < 0:
        hint = " The machine may have run out of memory." if -status == signal.SIGKILL else ""
        log.error(f"Error: rank {rank} was ended by {signal.Signals(-status).name}.{hint}")
    return 128 - status if status < 0 else status

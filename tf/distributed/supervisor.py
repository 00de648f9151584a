"""Runs the ranks of one machine as child processes that stop together. This needs Linux."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO

from ..system import exit_status
from ..system.console import log
from ..system.signals import on_stop_signal

_GRACE_SECONDS = 10  # After one rank has failed, the others get this long to notice and exit.
_LINES_SHOWN = 100  # A native abort prints its cause first, and then a long stack.
_PR_SET_PDEATHSIG = 1  # Linux's request for a signal when the parent process dies.


def run_ranks(command: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> int:
    """Runs `command` once for each rank, and returns the run's exit status.

    `environments` has the variables to add for each rank. The first rank writes to the terminal.
    The messages of another rank are shown only if its failure ended the run.
    """
    with _Ranks() as ranks:
        for rank, variables in environments.items():
            ranks.start(rank, command, variables)
        with on_stop_signal(ranks.forward_signal):
            failures = ranks.wait()
        if not failures:
            return exit_status.SUCCESS
        # Ranks that stop on a signal exit with its status, unless they then fail to save.
        if ranks.first_signal and exit_status.FAILURE not in failures.values():
            return exit_status.after_signal(ranks.first_signal)
        return ranks.report_failure(failures)


class _Ranks(contextlib.ExitStack):
    """The child processes. Any that still run at the end of the `with` block are killed."""

    def __init__(self) -> None:
        super().__init__()
        self.first_signal = 0
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._stderr_files: dict[int, IO[bytes]] = {}  # For all ranks but the first.
        self._prctl = ctypes.CDLL(None).prctl

    def start(self, rank: int, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Starts one rank, with `variables` added to this process's environment."""
        if self._processes:
            self._stderr_files[rank] = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(
            command,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stderr=self._stderr_files.get(rank),
            preexec_fn=self._set_up_child,
        )
        self._processes[rank] = self.enter_context(process)
        self.callback(process.kill)

    def forward_signal(self, number: int) -> None:
        """Passes the first signal on to every rank. A later Ctrl-C kills them.

        Other repeated signals are ignored, because schedulers and `timeout` send SIGTERM twice.
        """
        if not self.first_signal:
            self.first_signal = number
            self._signal_all(number)
        elif number == signal.SIGINT:
            self._signal_all(signal.SIGKILL)

    def wait(self) -> dict[int, int]:
        """Waits for the ranks to exit. Returns the status of each failed one, earliest first."""
        failures: dict[int, int] = {}
        deadline = math.inf
        while True:
            statuses = {rank: process.poll() for rank, process in self._processes.items()}
            failures |= {rank: status for rank, status in statuses.items() if status}
            if None not in statuses.values() or time.monotonic() > deadline:
                return failures
            if failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.1)

    def report_failure(self, failures: Mapping[int, int]) -> int:
        """Shows why the rank at fault has failed, and returns its exit status."""
        rank = self._rank_at_fault(failures)
        if rank in self._stderr_files:
            file = self._stderr_files[rank]
            file.seek(0)
            for line in file.read().decode(errors="replace").splitlines()[-_LINES_SHOWN:]:
                log.error(f"[rank {rank}] {line}")
        status = failures[rank]
        if status > 0:
            return status
        fatal_signal = signal.Signals(-status)  # That is how Popen reports a death by a signal.
        hint = ""
        if fatal_signal == signal.SIGKILL:
            hint = " If the machine ran out of memory, lower --ranks or raise --batch_chunk."
        log.error(f"Error: rank {rank} was ended by {fatal_signal.name}.{hint}")
        return exit_status.after_signal(fatal_signal)

    def _rank_at_fault(self, failures: Mapping[int, int]) -> int:
        # A rank that only lost contact with another is not to blame.
        suspects = [rank for rank in failures if failures[rank] != exit_status.LOST_CONTACT]
        suspects = suspects or list(failures)
        # If the first rank is among them, its message is already on the terminal.
        first_rank = next(iter(self._processes))
        return first_rank if first_rank in suspects else suspects[0]

    def _signal_all(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    def _set_up_child(self) -> None:
        """Runs in a child process, just before its command."""
        # In a process group of its own, a rank gets Ctrl-C only once: from `forward_signal`.
        os.setpgrp()
        self._prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value)

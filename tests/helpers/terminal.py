"""A real pseudo-terminal, with an emulator that shows what a person would see on it."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
import threading

import pyte
from running import wait_until
from support import MAIN

from transformer_xl import main
from transformer_xl.system.console import start_logging

_ROWS = 200


class Terminal(contextlib.ExitStack):
    """Records what is written to it during a `with` block. `columns=0` is a terminal of no size."""

    def __init__(self, columns=80):
        super().__init__()
        self._columns = columns
        self._received = b""
        self._our_end, self._programs_end = pty.openpty()
        size = struct.pack("HHHH", _ROWS if columns else 0, columns, 0, 0)
        fcntl.ioctl(self._programs_end, termios.TIOCSWINSZ, size)

        reader = threading.Thread(target=self._read_until_closed)
        reader.start()
        self.callback(os.close, self._our_end)
        self.callback(reader.join)
        self.callback(os.close, self._programs_end)

    def _read_until_closed(self):
        with contextlib.suppress(OSError):
            for data in iter(lambda: os.read(self._our_end, 4096), b""):
                self._received += data

    @contextlib.contextmanager
    def attached(self):
        """Makes this terminal the standard output and the standard error of the tests' process."""
        with (
            open(self._programs_end, "w", 1, encoding="utf-8", closefd=False) as stream,
            contextlib.redirect_stdout(stream),
            contextlib.redirect_stderr(stream),
        ):
            start_logging()
            yield
        start_logging()

    def run_here(self, *arguments):
        """Runs a command line in this process, and returns its exit status."""
        with self.attached():
            return main.run([str(argument) for argument in arguments])

    def start(self, *arguments, **options):
        """Starts `python tf/main.py ARGUMENTS` in the foreground, where Ctrl-C reaches it."""
        process = subprocess.Popen(
            [sys.executable, MAIN, *arguments],
            stdin=self._programs_end,
            stdout=self._programs_end,
            stderr=self._programs_end,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **options,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def press_ctrl_c(self):
        """Types Ctrl-C. The terminal echoes it, and signals a process that `start` has started."""
        os.write(self._our_end, b"\x03")
        self.wait_for("^C")

    def wait_for(self, text):
        assert wait_until(lambda: text in self.output, 300), self.output

    @property
    def output(self):
        """Everything that has been written, including what was erased again."""
        return self._received.decode(errors="replace")

    @property
    def lines(self):
        """The lines on the screen, down to the last one that has any text."""
        screen = pyte.Screen(self._columns or 80, _ROWS)
        pyte.Stream(screen).feed(self.output)
        return "\n".join(line.rstrip() for line in screen.display).rstrip().splitlines()


def screen_of(*arguments, columns=80):
    """Runs a command line in this process on a new terminal, and returns that terminal."""
    with Terminal(columns) as terminal:
        status = terminal.run_here(*arguments)
    assert status == 0, terminal.output
    return terminal

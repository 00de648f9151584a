"""Hides what TensorFlow's native code prints as it starts, unless the start fails."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .errors import UserError

_STDERR_DESCRIPTOR = 2
_ALL_WENT_WELL = b"\0all went well\n"

# Reads its input, and prints the end of it unless it is told that all went well. This is a
# process of its own so that it outlives an abort, whose cause the user then gets to see.
_KEEPER = f"""
import sys
lines = []
for line in sys.stdin.buffer:
    if line.endswith({_ALL_WENT_WELL!r}):
        break
    lines.append(line)
else:
    sys.stdout.buffer.writelines(lines[-100:])
"""


@contextlib.contextmanager
def stderr_only_on_failure() -> Iterator[None]:
    """Holds back standard error during the block, and shows it if the block fails or crashes.

    TensorFlow prints some notices before it reads TF_CPP_MIN_LOG_LEVEL, so that cannot hide them.
    A UserError explains itself, and so does not count as a failure.
    """
    # A program that embeds Python, such as a web server, gives its own name as the executable.
    can_start_python = Path(sys.executable or "").name.lower().startswith("python")
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0" or not can_start_python:
        yield
        return
    keeper = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _KEEPER],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=_STDERR_DESCRIPTOR,
        stderr=subprocess.DEVNULL,  # Ctrl-C reaches the keeper too.
    )
    with keeper:
        assert keeper.stdin
        failed = False
        try:
            with _stderr_redirected(keeper.stdin.fileno()):
                yield
        except Exception as error:
            failed = not isinstance(error, UserError)
            raise
        finally:
            if not failed:
                with contextlib.suppress(OSError):
                    keeper.stdin.write(_ALL_WENT_WELL)


@contextlib.contextmanager
def _stderr_redirected(descriptor: int) -> Iterator[None]:
    """Sends standard error to `descriptor`. Replacing sys.stderr would not affect native code."""
    sys.stderr.flush()
    original = os.dup(_STDERR_DESCRIPTOR)
    os.dup2(descriptor, _STDERR_DESCRIPTOR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR_DESCRIPTOR)
        os.close(original)

"""The standard streams. Log lines and progress bars both go to standard error."""

import contextlib
import io
import logging
import os
import sys
from typing import Any, NoReturn

from tqdm import tqdm

from .errors import UserError, printable

log = logging.getLogger("transformer_xl")
nvidia_log = log.getChild("nvidia")  # The lines of NVIDIA's release, which users' programs parse.


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A log that has died, as `tee` does on Ctrl-C, is no reason to lose a run.
        with contextlib.suppress(OSError, RuntimeError):
            prefix = "Warning: " if record.levelno == logging.WARNING else ""
            if record.name == nvidia_log.name:
                prefix = "INFO:tensorflow:"  # As TensorFlow 1 wrote it.
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


class _Closed(io.TextIOBase):
    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UserError(f"Standard {self._name} is closed. Connect it to a file or a pipe.")

    read = readline = write = _refuse
    buffer = property(_refuse)


def replace_closed_streams() -> None:
    """After `2>&-` messages are dropped. A closed input or output is refused once it is used."""
    # Left free, descriptors 0 to 2 would go to the next files opened, and messages into those.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin, sys.stdout = sys.stdin or _Closed("input"), sys.stdout or _Closed("output")
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def start_logging(*, quiet: bool = False) -> None:
    """Shows `log` on standard error. `quiet` is for the ranks other than 0."""
    log.handlers, log.propagate = [_AboveProgressBar()], False
    log.setLevel(logging.ERROR if quiet else logging.INFO)


def counted(number: float, thing: str) -> str:
    return f"{number:.10g} {thing}{'s' * (number != 1)}"


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """A bar with the time left on a terminal; nothing in a file or a pipe."""
    hidden = not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO))
    return tqdm(
        desc=description, total=total, disable=hidden, leave=False, dynamic_ncols=True, **options
    )

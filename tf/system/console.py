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

_STDERR_DESCRIPTOR = 2


def start_logging(*, quiet: bool = False) -> None:
    """Shows `log` on standard error. `quiet` shows only errors, as on ranks other than 0."""
    log.handlers = [_StderrHandler()]
    log.propagate = False
    log.setLevel(logging.ERROR if quiet else logging.INFO)


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """Returns a bar that shows the time left on a terminal, and nothing in a file or a pipe."""
    is_shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    return tqdm(
        desc=description,
        total=total,
        disable=not is_shown,
        leave=False,
        dynamic_ncols=True,
        **options,
    )


def counted(number: float, noun: str) -> str:
    """Returns the number with its noun, as in "1 layer" and "2 layers"."""
    ending = "" if number == 1 else "s"
    return f"{number:.10g} {noun}{ending}"


def prepare_streams() -> None:
    """Makes the standard streams safe to use, however the process was started."""
    _replace_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        # A file or a pipe gets the same bytes on every system. Windows would change the line ends,
        # and choose a code page that lacks most characters.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")


def flush_streams() -> None:
    """Writes what is still buffered, and drops what cannot be written."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # Otherwise Python would try again as it exits, and print an error of its own.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _replace_closed_streams() -> None:
    """Fills in for streams that the shell has closed, as with `2>&-`.

    Messages for a closed standard error are dropped. A closed input or output raises a UserError
    when it is used.
    """
    # If descriptors 0 to 2 stayed free, the next files to be opened would get them, and messages
    # would be written into those files.
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= _STDERR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)

    sys.stdin = sys.stdin or _ClosedStream("input")
    sys.stdout = sys.stdout or _ClosedStream("output")
    sys.stderr = sys.stderr or os.fdopen(
        _STDERR_DESCRIPTOR, "w", encoding="utf-8", errors="backslashreplace", closefd=False
    )


class _StderrHandler(logging.Handler):
    """Writes log lines above the progress bar, if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == nvidia_log.name:
            prefix = "INFO:tensorflow:"  # As TensorFlow 1 wrote it.
        elif record.levelno == logging.WARNING:
            prefix = "Warning: "
        else:
            prefix = ""
        # The log's reader may have gone, as `tee` does on Ctrl-C. The run must still be saved.
        with contextlib.suppress(OSError, RuntimeError):
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


class _ClosedStream(io.TextIOBase):
    """Raises a UserError on any attempt to read or write."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UserError(f"Standard {self._name} is closed. Connect it to a file or a pipe.")

    read = readline = write = _refuse
    buffer = property(_refuse)

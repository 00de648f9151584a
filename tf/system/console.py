"""The standard streams. Log lines and progress bars both go to standard error.

A file or a pipe gets the full log. A terminal gets a brief one, which leaves out `nvidia_log` and
the details that are logged with `log.debug`.
"""

import contextlib
import io
import logging
import os
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

from .errors import UserError, printable

log = logging.getLogger("transformer_xl")
nvidia_log = log.getChild("nvidia")  # The lines of NVIDIA's release, which users' programs parse.

_STDERR_DESCRIPTOR = 2
_USUAL_TERMINAL_SIZE = os.terminal_size((80, 24))
_WIDEST_TEXT = 100  # Longer lines of prose are hard to read.


def start_logging(*, quiet: bool = False, verbose: bool = False) -> None:
    """Shows `log` on standard error.

    `verbose` gives a terminal the full log too. `quiet` shows only errors, as on ranks above 0.
    """
    is_brief = sys.stderr.isatty() and not verbose
    log.handlers = [_StderrHandler(wraps_lines=is_brief)]
    log.propagate = False
    nvidia_log.disabled = is_brief
    if quiet:
        log.setLevel(logging.ERROR)
    else:
        log.setLevel(logging.INFO if is_brief else logging.DEBUG)


def log_is_brief() -> bool:
    """Returns whether a person at a terminal reads the log, and has not asked for all of it."""
    return nvidia_log.disabled


def text_width(stream: TextIO) -> int:
    """Returns the number of characters at which to wrap the text that is written to `stream`."""
    if not stream.isatty():
        return _WIDEST_TEXT
    size = _terminal_size(stream) or _USUAL_TERMINAL_SIZE
    return min(size.columns, _WIDEST_TEXT)


def _terminal_size(stream: TextIO) -> os.terminal_size | None:
    """Returns None for a terminal that does not know its size, as some in containers do not."""
    try:
        size = os.get_terminal_size(stream.fileno())
    except OSError:
        return None
    return size if size.columns and size.lines else None


def wrap(text: str, width: int, *, first: str = "", indent: str = "") -> str:
    """Breaks `text` into lines, but never within a flag or a path.

    The first line starts with `first`, and all others with `indent`.
    """
    return textwrap.fill(
        text,
        width,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """Returns a bar that shows the time left on a terminal, and nothing in a file or a pipe."""
    is_shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    return _ProgressBar(
        desc=description,
        total=total,
        disable=not is_shown,
        leave=False,
        dynamic_ncols=_terminal_size(sys.stderr) is not None,  # It follows a resized window.
        ncols=_USUAL_TERMINAL_SIZE.columns - 1,
        nrows=_USUAL_TERMINAL_SIZE.lines,
        **options,
    )


class _ProgressBar(tqdm):
    """A bar that leaves the cursor at the start of its line.

    A terminal echoes Ctrl-C as "^C". At the end of the bar, that would spill into a second line,
    and the bar could then no longer be erased.
    """

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        super().display(msg, pos)
        self.fp.write("\r")
        self.fp.flush()


@contextlib.contextmanager
def ending_line_on_ctrl_c() -> Iterator[None]:
    """Moves past the "^C" that a terminal echoes, so that the shell's prompt starts a new line."""
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            with contextlib.suppress(OSError):
                print(file=sys.stderr)
        raise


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

    def __init__(self, *, wraps_lines: bool) -> None:
        super().__init__()
        self._wraps_lines = wraps_lines

    def emit(self, record: logging.LogRecord) -> None:
        """Writes one record, with its prefix and with its control characters escaped."""
        if record.name == nvidia_log.name:
            prefix = "INFO:tensorflow:"  # As TensorFlow 1 wrote it.
        elif record.levelno == logging.WARNING:
            prefix = "Warning: "
        else:
            prefix = ""
        text = prefix + printable(record.getMessage())
        # An indented line is a command or a quotation, which must stay whole to be pasted.
        if self._wraps_lines and not text.startswith(" "):
            text = wrap(text, text_width(sys.stderr), indent="  ")
        # The log's reader may have gone, as `tee` does on Ctrl-C. The run must still be saved.
        with contextlib.suppress(OSError, RuntimeError):
            tqdm.write(text, file=sys.stderr)


class _ClosedStream(io.TextIOBase):
    """Raises a UserError on any attempt to read or write."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise UserError(f"Standard {self._name} is closed. Connect it to a file or a pipe.")

    read = readline = write = _refuse
    buffer = property(_refuse)

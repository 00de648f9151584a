"""Log lines and progress bars, both on standard error."""

import contextlib
import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("transformer_xl")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A log that has died, as `tee` does on Ctrl-C, is no reason to lose a run.
        with contextlib.suppress(OSError, RuntimeError):
            # Users' log parsers expect the prefix that TensorFlow 1 wrote.
            tqdm.write(f"{record.levelname}:tensorflow:{record.getMessage()}", file=sys.stderr)


def start_logging(*, quiet: bool = False) -> None:
    """Shows `log` on standard error. `quiet` is for the ranks other than 0."""
    log.handlers = [_AboveProgressBar()]
    log.propagate = False
    log.setLevel(logging.ERROR if quiet else logging.INFO)


def progress_bar(description: str, total: int | None, **options: Any) -> "tqdm[Any]":
    """A bar with the time left on a terminal; nothing in a file or a pipe."""
    hidden = not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO))
    return tqdm(
        desc=description, total=total, disable=hidden, leave=False, dynamic_ncols=True, **options
    )

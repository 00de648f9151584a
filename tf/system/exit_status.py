"""The one place where exceptions become error messages and exit statuses."""

import contextlib
import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable

from .console import flush_streams, prepare_streams
from .errors import UserError, cause_of, explain, printable

SUCCESS = 0
FAILURE = 1  # Bad input, or a fault of the machine such as a full disk.
MISSED_TARGET = 3  # A run did not reach --target_perplexity or --target_throughput.
UNEXPECTED_ERROR = 70  # A bug, here or in a library.
LOST_CONTACT = 75  # This rank stopped only because another rank did.


def after_signal(signal_number: int) -> int:
    """Returns the status that a shell reports for a process that this signal ended."""
    return 128 + signal_number


def run_command(command: Callable[[], int | None]) -> int:
    """Runs a command and returns its exit status. Expected failures become a one-line message.

    `command` returns its own status, or None for success. Bugs are raised to the caller.
    """
    try:
        status = command()
        sys.stdout.flush()
    except (UserError, OSError, MemoryError) as error:
        if _is_closed_pipe(error):
            return SUCCESS  # The reader, such as `head`, has what it wanted.
        _print_error(explain(error))
        return FAILURE
    except ModuleNotFoundError as error:
        _print_error(f"{error.name} is not installed. Run `pip install -r requirements.txt`.")
        return FAILURE
    except KeyboardInterrupt:
        return after_signal(signal.SIGINT)
    return status or SUCCESS


def run_program(main: Callable[[], int]) -> int:
    """Runs `main` as the whole work of this process, and returns the status to exit with.

    Even a bug becomes a one-line message, unless TXL_TRACEBACK is set.
    """
    prepare_streams()
    try:
        return main()
    except Exception as error:
        if os.environ.get("TXL_TRACEBACK"):
            raise
        _print_error(f"{_blame(error)}: {cause_of(error)}. TXL_TRACEBACK=1 shows where.")
        return UNEXPECTED_ERROR
    finally:
        flush_streams()


def _is_closed_pipe(error: Exception) -> bool:
    """Returns whether `error` means that the reader of standard output has gone."""
    if not isinstance(error, OSError) or error.errno != errno.EINVAL:
        return isinstance(error, BrokenPipeError)
    # Windows reports a closed pipe as an invalid argument. So do other faults, but after those the
    # output can still be written.
    try:
        print(flush=True)
    except OSError:
        return True
    return False


def _blame(error: Exception) -> str:
    """Says which package raised `error`: this one, or a library."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = str(frames[-1].f_globals.get("__name__"))
    package = module.partition(".")[0]
    if package == __name__.partition(".")[0]:
        return "transformer-xl has a bug"
    return f"{package} failed"


def _print_error(message: str) -> None:
    with contextlib.suppress(OSError):  # Standard error may be on a full disk.
        print(f"Error: {printable(message)}", file=sys.stderr)

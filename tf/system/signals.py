"""The signals that ask a run to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with the signal's number on Ctrl-C, SIGTERM or SIGHUP during the block.

    Python delivers signals to the main thread only, so in any other thread this does nothing.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _stop_signals():
                previous = signal.signal(number, lambda received, _frame: handler(received))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


def _stop_signals() -> list[signal.Signals]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and `nohup` has asked for it to be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return numbers

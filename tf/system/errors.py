"""The one exception that users are meant to see, and how their text is shown in messages."""

import re

# What a terminal obeys, what breaks or reorders a line, and bytes that were no text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` as one line, with its control characters escaped as in a Python string."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class UserError(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def explain(error: UserError | OSError | MemoryError) -> str:
    """The message for a failure that is no fault of the program."""
    if isinstance(error, MemoryError):
        return "The machine is out of memory. Use a smaller batch, context or input."
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}.")
    return printable(str(error))

"""The one exception that users are meant to see, and the wording of other exceptions."""

import re

# Terminal escape codes, characters that break or reorder a line, and undecodable bytes.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# What TensorFlow adds around the cause of an error inside a graph.
_GRAPH_CONTEXT = re.compile(
    r"""
      ^Graph\ execution\ error:
    | ^Detected\ at\ node\ .*
    | ^The\ op\ is\ created\ at:
    | ^in\ user\ code:
    | ^\ *File\ ".*",\ line\ \d+.*(?:\n\ {4,}\S.*)?  # A stack frame, and its line of source.
    | ^\ *\[Previous\ line\ repeated\ .*
    | ^<stack\ traces\ unavailable>
    | ^\d+\ (?:root\ error\(s\)\ found|successful\ operations|derived\ errors\ ignored)\.
    | \{\{function_node\ [^}]*\}\}
    | ^\s*\[\[.*\]\]                                 # The node's name.
    | \[Op:__inference_[^]]*\]
    """,
    re.MULTILINE | re.VERBOSE,
)
_MAX_CAUSE_LENGTH = 600


def printable(text: str) -> str:
    """Returns `text` as one line, with its control characters escaped as in a Python string."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0]).strip("'"), text)


class UserError(Exception):
    """Bad input. The message names the cause and the fix, and is shown without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def explain(error: UserError | OSError | MemoryError) -> str:
    """Returns the message for a failure that is no fault of the program."""
    if isinstance(error, MemoryError):
        return "The machine is out of memory. Use a smaller batch, context or input."
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}.")
    return printable(str(error))


def cause_of(error: BaseException) -> str:
    """Returns the type and the cause of any exception as one short line, without a full stop.

    For an error inside a graph, TensorFlow first lists the Python stack that made the failing op,
    and gives the cause last. Only the cause is kept.
    """
    words = _GRAPH_CONTEXT.sub("", str(error)).split()
    cause = " ".join(words).rstrip(".")
    if len(cause) > _MAX_CAUSE_LENGTH:
        half = _MAX_CAUSE_LENGTH // 2
        cause = f"{cause[:half]} [...] {cause[-half:]}"
    name = type(error).__name__
    return printable(f"{name}: {cause}" if cause else name)

"""The table of commands, and the one place where errors become messages and exit codes.

`python main.py --help` lists the commands.
"""

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    run_as_package_module("main")


import contextlib
import difflib
import os
import signal
import traceback
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from . import compile_cache
from .cli import (
    commands,
    convert,
    evaluate,
    generate,
    harness,
    prepare,
    score,
)
from .cli.flags import listing, parse
from .console import replace_closed_streams, start_logging
from .errors import UserError, explain, printable
from .resolve import resolve
from .training import launch

_UNEXPECTED_ERROR = 70  # An exit status, EX_SOFTWARE.
_HELP = {"-h", "-help", "--help", "--helpfull", "--helpshort"}


class Command(NamedTuple):
    """The type of the `function`'s argument says which flags the command has."""

    function: Callable[..., int | None]
    summary: str
    arguments: str = ""


COMMANDS = {
    "prepare": Command(prepare.run, "Turn text into a vocabulary and tfrecords."),
    "train": Command(commands.train, "Train a model, or resume the run in --model_dir."),
    "eval": Command(evaluate.run, "Measure a checkpoint's perplexity, speed and latency."),
    "score": Command(score.run, "Print the log-probability of each line or record."),
    "generate": Command(generate.run, "Continue a prompt."),
    "info": Command(commands.info, "Say what a model is, how it was trained and how good it is."),
    "share": Command(
        convert.share, "Write a model folder to hand on: weights and vocabulary only."
    ),
    "export": Command(convert.export, "Write a SavedModel, or a model for ONNX Runtime."),
    "import": Command(
        convert.import_model, "Make a model folder of a Hugging Face model.", "MODEL"
    ),
    "harness": Command(harness.forward, "Run lm-evaluation-harness on a model."),
    "average": Command(
        convert.average, "Write the mean of several checkpoints.", "[CHECKPOINT ...]"
    ),
}
_NO_COMMAND = Command(commands.original, "Without a command, --do_train and --do_eval decide.")


def run(argv: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    start_logging()
    try:
        status = _dispatch(argv) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        _drop(sys.stdout)  # The reader has what it wanted.
        return 0
    except (UserError, OSError, MemoryError) as error:
        _complain(explain(error))
    except ModuleNotFoundError as error:
        _complain(f"{error.name} is not installed. Run `pip install -r requirements.txt`.")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"Error: {message}", file=sys.stderr)


def _drop(stream: TextIO) -> None:
    """Or Python would complain again when it flushes the stream at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _dispatch(argv: Sequence[str]) -> int | None:
    name, rest = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else ("", argv)
    if name == launch.RANK_COMMAND:
        return launch.run_as_a_rank(Path(*rest))
    if name and name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {', '.join(COMMANDS)}."
        raise UserError(f"Unknown command {name!r}. {hint}")
    command = COMMANDS.get(name, _NO_COMMAND)
    if name == "harness":  # Its flags are another program's.
        return command.function(rest)
    hints = typing.get_type_hints(command.function)
    kind: Any = hints.get("settings", commands.OriginalSettings)
    if _HELP & set(rest):
        print(_usage(name, command), listing(kind), sep="\n")
        return 0
    given, arguments = parse(kind, rest)
    if arguments and not command.arguments:
        raise UserError(
            f"Unexpected argument {arguments[0]!r}. Flags look like --name=value,"
            " and a switch is turned off with --noname or --name=false."
        )
    return command.function(resolve(kind, given, arguments) if name else given)


def _usage(name: str, command: Command) -> str:
    lines = [f"Usage: transformer-xl {name or '[COMMAND]'} [FLAGS] {command.arguments}".rstrip()]
    if not name:
        lines += ["", "Commands (each has its own --help):"]
        lines += [f"  {key:10}{value.summary}" for key, value in COMMANDS.items()]
    return "\n".join([*lines, "", command.summary])


def _culprit(error: Exception) -> str:
    """Whose code raised `error`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return "transformer-xl has a bug" if package == __package__ else f"{package} failed"


def main() -> int:
    replace_closed_streams()
    try:
        return run(sys.argv[1:])
    except Exception as error:
        if os.environ.get("TXL_TRACEBACK"):
            raise
        if complaint := compile_cache.complaint(error):
            _complain(complaint)
            return 1
        cause = printable(traceback.format_exception_only(error)[-1].strip()[:500])
        _complain(f"{_culprit(error)}: {cause}. TXL_TRACEBACK=1 shows where.")
        return _UNEXPECTED_ERROR
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                _drop(stream)


if __name__ == "__main__":
    sys.exit(main())

"""The table of commands, and the one place where errors become messages and exit codes.

`python main.py --help` lists the commands.
"""

import sys

if __name__ == "__main__" and not __package__:
    from _bootstrap import run_as_package_module

    run_as_package_module("main")


import contextlib
import dataclasses
import difflib
import importlib
import os
import signal
import traceback
from collections.abc import Sequence
from typing import Any, TextIO

from . import compile_cache
from .cli import help as help_text
from .cli.options import parse
from .console import replace_closed_streams, start_logging
from .errors import UserError, explain, printable

_INTERNAL_ERROR = 70  # An exit status, EX_SOFTWARE.


@dataclasses.dataclass(frozen=True)
class Command:
    """`module`, in cli/, has `GROUPS`, which are its settings, and `run(options)`.

    One that `forwards` its arguments to another program has `forward(arguments)` instead.
    """

    module: str
    summary: str
    arguments: str = ""
    forwards: bool = False


COMMANDS = {
    "prepare": Command("prepare", "Turn text into a vocabulary and tfrecords."),
    "train": Command("train", "Train a model, or resume the run in --model_dir."),
    "eval": Command("evaluate", "Measure a checkpoint's perplexity, speed and latency."),
    "score": Command("score", "Print the log-probability of each line or record."),
    "generate": Command("generate", "Continue a prompt."),
    "info": Command("info", "Say what a model is, how it was trained and how good it is."),
    "share": Command("share", "Write a model folder to hand on: weights and vocabulary only."),
    "export": Command("export", "Write a SavedModel, as TensorFlow Serving loads it."),
    "import": Command(
        "import_model", "Make a model folder of a Hugging Face model.", "HUB_ID_OR_FOLDER"
    ),
    "harness": Command("harness", "Run lm-evaluation-harness on a model.", "ARGS", forwards=True),
    "average": Command("average", "Write the mean of several checkpoints.", "[CHECKPOINT ...]"),
}
_NO_COMMAND = Command("original", "Without a command, --do_train and --do_eval decide.")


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
    name = argv[0] if argv and not argv[0].startswith("-") else ""
    if name and name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {', '.join(COMMANDS)}."
        raise UserError(f"Unknown command {name!r}. {hint}")
    command, rest = (COMMANDS[name], argv[1:]) if name else (_NO_COMMAND, argv)
    module: Any = importlib.import_module(f".cli.{command.module}", __package__)
    if command.forwards:
        return int(module.forward(rest))
    if {"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(rest):
        print(_usage(name, command), help_text.render(module.GROUPS), sep="\n")
        return 0
    options = parse([*module.GROUPS, *getattr(module, "IGNORED_GROUPS", ())], rest)
    if options.arguments and not command.arguments:
        raise UserError(
            f"Unexpected argument {options.arguments[0]!r}. Flags look like --name=value,"
            " and a switch is turned off with --noname or --name=false."
        )
    for group in module.GROUPS:
        group.check_ranges(options.given)
    status: int | None = module.run(dataclasses.replace(options, argv=argv))
    return status


def _usage(name: str, command: Command) -> str:
    lines = [f"Usage: transformer-xl {name or '[COMMAND]'} [FLAGS] {command.arguments}".rstrip()]
    if not name:
        lines += ["", "Commands (each has its own --help):"]
        lines += [f"  {key:10}{value.summary}" for key, value in COMMANDS.items()]
    return "\n".join([*lines, "", command.summary])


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
        _complain(f"transformer-xl has a bug: {cause}. TXL_TRACEBACK=1 shows where.")
        return _INTERNAL_ERROR
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                _drop(stream)


if __name__ == "__main__":
    sys.exit(main())

"""The table of commands, and the one place where errors become messages and exit codes."""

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

from .cli import evaluate, export, info, original, run_harness, score
from .cli.average import average
from .cli.flags import listing, parse
from .cli.generate import generate
from .cli.import_model import import_model
from .cli.prepare import prepare
from .cli.share import share
from .config.command_settings import RunSettings
from .config.resolve import resolve
from .system import compile_cache
from .system.console import replace_closed_streams, start_logging
from .system.errors import UserError, explain, printable
from .training import start


def train(settings: RunSettings) -> int:
    """Runs the `train` command, and returns its exit status."""
    return start.run(settings)


# Each returns its exit status, or None for 0. The type of its `settings` says what its flags are.
COMMANDS: dict[str, tuple[Callable[..., int | None], str]] = {
    "prepare": (prepare, "Turn text into a vocabulary and tfrecords."),
    "train": (train, "Train a model, or resume the run in --model_dir."),
    "eval": (evaluate.run, "Measure a checkpoint's perplexity, speed and latency."),
    "score": (score.score, "Print the log-probability of each line or record."),
    "generate": (generate, "Continue a prompt."),
    "info": (info.run, "Say what a model is and how good, or compare runs."),
    "share": (share, "Write a model folder to hand on: weights and vocabulary only."),
    "export": (export.export, "Write a SavedModel, or a model for ONNX Runtime."),
    "import": (import_model, "Make a model folder of a Hugging Face model."),
    "harness": (run_harness.forward, "Run lm-evaluation-harness on a model."),
    "average": (average, "Write the mean of several checkpoints."),
}
_ARGUMENTS = {"info": " [FOLDER ...]", "import": " MODEL", "average": " [CHECKPOINT ...]"}
_OVERVIEW = "Commands (each has its own --help; without one, --do_train and --do_eval decide):"
_OVERVIEW += "".join(f"\n  {name:10}{summary}" for name, (_, summary) in COMMANDS.items())


def _dispatch(argv: Sequence[str]) -> int | None:
    name, *rest = argv if argv and not argv[0].startswith("-") else ("", *argv)
    if name == start.RANK_COMMAND:
        return start.run_as_a_rank(Path(*rest))
    if name and name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {', '.join(COMMANDS)}."
        raise UserError(f"Unknown command {name!r}. {hint}")
    function, summary = COMMANDS.get(name, (original.run, _OVERVIEW))
    if name == "harness":  # Its flags are another program's.
        return function(rest)
    kind = typing.get_type_hints(function).get("settings", original.OriginalSettings)
    if {"-h", "-help", "--help", "--helpfull", "--helpshort"} & set(rest):
        print(f"Usage: transformer-xl {name or '[COMMAND]'} [FLAGS]{_ARGUMENTS.get(name, '')}")
        print("", summary, *listing(kind), sep="\n")
        return 0
    given, arguments = parse(kind, rest)
    if arguments and name not in _ARGUMENTS:
        raise UserError(
            f"Unexpected argument {arguments[0]!r}. Flags look like --name=value,"
            " and a switch is turned off with --noname or --name=false."
        )
    return function(resolve(kind, given, arguments) if name else given)


def run(argv: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    start_logging()
    try:
        status = _dispatch(argv) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 0  # The reader has what it wanted.
    except (UserError, OSError, MemoryError) as error:
        return _fail(explain(error))
    except ModuleNotFoundError as error:
        return _fail(f"{error.name} is not installed. Run `pip install -r requirements.txt`.")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _fail(message: str, status: int = 1) -> int:
    with contextlib.suppress(OSError):
        print(f"Error: {printable(message)}", file=sys.stderr)
    return status


def main() -> int:
    replace_closed_streams()
    try:
        return run(sys.argv[1:])
    except Exception as error:
        if os.environ.get("TXL_TRACEBACK"):
            raise
        if complaint := compile_cache.complaint(error):
            return _fail(complaint)
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        culprit = "transformer-xl has a bug" if package == __package__ else f"{package} failed"
        cause = traceback.format_exception_only(error)[-1].strip()[:500]
        return _fail(f"{culprit}: {cause}. TXL_TRACEBACK=1 shows where.", os.EX_SOFTWARE)
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would complain again when it flushes the stream at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    sys.exit(main())

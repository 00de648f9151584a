"""The `harness` command, which runs lm-evaluation-harness with that program's own flags."""

import importlib
import re
import sys
from collections.abc import Sequence

from ..system.errors import UserError

_FLAG_THAT_NAMES_A_MODEL = re.compile("(--model|--config|-M|-C)(=.*)?")


def forward(arguments: Sequence[str]) -> int:
    """Runs the harness's command line in this process, and returns its exit status."""
    # This registers the model, or says how to install the harness.
    importlib.import_module("..harness", __package__)
    from lm_eval.__main__ import cli_evaluate

    own_argv = sys.argv
    sys.argv = ["transformer-xl harness", *_with_default_model(arguments)]
    try:
        cli_evaluate()
    except SystemExit as stop:
        return int(stop.code or 0)
    except ValueError as error:  # The harness raises this for a task or a model that it lacks.
        raise UserError(f"The harness stopped: {error}") from None
    finally:
        sys.argv = own_argv
    return 0


def _with_default_model(arguments: Sequence[str]) -> list[str]:
    """Adds `--model transformer_xl` to a command that has --model_args but names no model."""
    has_model_args = any(word.startswith("--model_args") or word == "-a" for word in arguments)
    names_a_model = any(_FLAG_THAT_NAMES_A_MODEL.fullmatch(word) for word in arguments)
    if has_model_args and not names_a_model:
        return [*arguments, "--model", "transformer_xl"]
    return list(arguments)

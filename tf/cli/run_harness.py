"""The `harness` command. Its flags are lm-evaluation-harness's own."""

import importlib
import re
import sys
from collections.abc import Sequence

from ..system.errors import UserError


def forward(arguments: Sequence[str]) -> int:
    """The model is `transformer_xl` unless one is named."""
    importlib.import_module("..harness", __package__)  # Registers it, or names the missing extra.
    from lm_eval.__main__ import cli_evaluate

    named = any(re.fullmatch("(--model|--config|-M|-C)(=.*)?", word) for word in arguments)
    evaluates = any(word.startswith("--model_args") or word == "-a" for word in arguments)
    before = sys.argv
    sys.argv = ["transformer-xl harness", *arguments]
    sys.argv += ["--model", "transformer_xl"] * (evaluates and not named)
    try:
        cli_evaluate()
    except SystemExit as stop:
        return int(stop.code or 0)
    except ValueError as error:  # How it refuses a task or a model that it does not know.
        raise UserError(f"The harness stopped: {error}") from None
    finally:
        sys.argv = before
    return 0

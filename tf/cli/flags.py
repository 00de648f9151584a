"""A command line's flags: read with absl, and listed for --help."""

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags as absl

from ..config.fields import Flag
from ..config.run import CommandSettings, RunSettings
from ..errors import UserError
from ..resolve import unknown_flag

_WIDTH, _INDENT = 100, 32


def parse(kind: type[CommandSettings], argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags that `argv` gives, as they were typed, and its other arguments."""
    # Commands give one name different meanings, so each parse has its own FlagValues.
    values = absl.FlagValues()
    known = kind.flags() | {name: RunSettings.flags()[name] for name in kind.IGNORED}
    for name, flag in known.items():
        text = absl.DEFINE_multi_string if flag.repeated else absl.DEFINE_string
        define: Any = absl.DEFINE_boolean if flag.kind is bool else text
        define(name, None, name, flag_values=values, module_name=__name__)
    try:
        arguments = values(["", *argv])[1:]
    except absl.UnrecognizedFlagError as error:
        if error.flagname in RunSettings.flags():
            raise UserError(f"--{error.flagname} is for `train`. Leave it out here.") from None
        raise unknown_flag(error.flagname, kind.flags()) from None
    except (absl.Error, ValueError) as error:
        raise UserError(f"Cannot read the flags: {error}") from None
    return {name: values[name].value for name in known if values[name].present}, arguments


def listing(kind: type[CommandSettings]) -> str:
    lines: list[str] = []
    shown: set[str] = set()
    has_a_model = "eval_ckpt_path" in kind.flags() and "train_steps" not in kind.flags()
    for group in kind.groups().values():
        if flags := [flag for flag in group.flags().values() if flag.name not in shown]:
            lines += ["", (inspect.getdoc(group) or "").splitlines()[0].rstrip(".") + ":"]
        for flag in flags:
            inherited = has_a_model and flag.kept == "model"
            lines.append(_describe(flag, "the model's" if inherited else flag.default))
            shown.add(flag.name)
    return "\n".join(lines)


def _describe(flag: Flag, default: Any) -> str:
    text = flag.help + (f" One of {', '.join(flag.choices)}." if flag.choices else "")
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    if default not in (None, ""):
        text += f" (default: {str(default).lower() if isinstance(default, bool) else default})"
    name = f"  --{'[no]' * (flag.kind is bool)}{flag.name} ".ljust(_INDENT)
    return textwrap.fill(
        text, _WIDTH, initial_indent=name, subsequent_indent=" " * _INDENT, break_on_hyphens=False
    )

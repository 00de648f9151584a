"""A command line's flags: read with absl, and listed for --help."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags as absl

from ..config.command_settings import CommandSettings, RunSettings
from ..config.resolve import unknown_flag
from ..system.errors import UserError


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
        raise unknown_flag(error.flagname, kind.flags()) from None
    except (absl.Error, ValueError) as error:
        raise UserError(f"Cannot read the flags: {error}") from None
    return {name: values[name].value for name in known if values[name].present}, arguments


def listing(kind: type[CommandSettings]) -> Iterator[str]:
    """The lines of --help: each group's heading, and its flags."""
    left = kind.flags()
    has_a_model = "eval_ckpt_path" in left and "train_steps" not in left
    for group in kind.groups().values():
        if flags := [left.pop(name) for name in group.flags() if name in left]:
            yield "\n" + (inspect.getdoc(group) or "").splitlines()[0].rstrip(".") + ":"
        for flag in flags:
            default = "the model's" if has_a_model and flag.kept == "model" else typed(flag.default)
            text = flag.help + (f" One of {', '.join(flag.choices)}." if flag.choices else "")
            text += f" (default: {default})" if default else ""
            name = f"  --{'[no]' * (flag.kind is bool)}{flag.name} ".ljust(32)
            yield textwrap.TextWrapper(100, name, " " * 32, break_on_hyphens=False).fill(text)


def typed(value: Any) -> str:
    """A setting as one would type it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)

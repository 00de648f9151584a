"""The list of a command's flags, for --help."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from ..config.command_settings import CommandSettings
from ..config.fields import Flag

_LINE_WIDTH = 100
_HELP_COLUMN = 32


def flag_listing(settings_class: type[CommandSettings]) -> Iterator[str]:
    """Yields the heading of each group of flags, and then a paragraph for each of its flags."""
    unlisted = settings_class.flags()  # Two groups may have a flag in common.
    loads_a_model = "eval_ckpt_path" in unlisted and "train_steps" not in unlisted
    for group in settings_class.groups().values():
        flags = [unlisted.pop(name) for name in group.flags() if name in unlisted]
        if flags:
            heading = (inspect.getdoc(group) or "").splitlines()[0].rstrip(".")
            yield f"\n{heading}:"
        for flag in flags:
            yield _paragraph(flag, is_inherited=loads_a_model and flag.kept == "model")


def _paragraph(flag: Flag, *, is_inherited: bool) -> str:
    text = flag.help
    if flag.choices:
        text += f" One of {', '.join(flag.choices)}."
    default = "the model's" if is_inherited else as_typed(flag.default)
    if default:
        text += f" (default: {default})"
    name = f"--[no]{flag.name}" if flag.kind is bool else f"--{flag.name}"
    return textwrap.fill(
        text,
        _LINE_WIDTH,
        initial_indent=f"  {name} ".ljust(_HELP_COLUMN),
        subsequent_indent=" " * _HELP_COLUMN,
        break_on_hyphens=False,
    )


def as_typed(value: Any) -> str:
    """Returns a setting's value as it is typed on the command line."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value)

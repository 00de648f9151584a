"""Lays out --help and --helpfull. The generated flag reference uses the same descriptions."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..config.command_settings import CommandSettings, RunSettings
from ..config.fields import Flag
from ..system.console import text_width, wrap
from .help_pages import CHOSEN_BY_AUTO, FIRST_EXAMPLES, PAGES

_HELP_COLUMN = 24


class FlagGroup(NamedTuple):
    """Some flags under one heading. `note` applies to all of them, and may be empty."""

    title: str
    note: str
    flags: Sequence[Flag]


def overview(summaries: Mapping[str, str]) -> Iterator[str]:
    """Yields the screen of `transformer-xl --help`. `summaries` has a line for each command."""
    yield "Usage: transformer-xl COMMAND [FLAGS]"
    yield from _command_list(summaries)
    yield from _examples(FIRST_EXAMPLES)
    yield "\nCOMMAND --help shows a command's common flags, and --helpfull shows all flags."


def nvidias_help(
    summaries: Mapping[str, str], settings_class: type[CommandSettings]
) -> Iterator[str]:
    """Yields the help of `python main.py`, which lists all flags of NVIDIA's command line."""
    yield "Usage: python main.py [COMMAND] [FLAGS]"
    yield from _command_list(summaries)
    yield _paragraph(
        "Each command has its own --help. Without a command, this is NVIDIA's command line:"
        " --do_train and --do_eval say what to do, and the flags are those below."
    )
    yield from all_flags(settings_class)


def introduction(name: str, summary: str, arguments: str = "") -> Iterator[str]:
    """Yields the start of a command's help: what it does, and examples."""
    page = PAGES[name]
    yield f"Usage: transformer-xl {name} [FLAGS] {arguments}".rstrip()
    yield summary
    yield from _examples(page.examples)
    if page.note:
        yield _paragraph(page.note)


def common_flags(name: str, settings_class: type[CommandSettings]) -> Iterator[str]:
    """Yields the rest of a command's --help."""
    flags = settings_class.flags()
    common = PAGES[name].common_flags
    yield "\nCommon flags:"
    for common_name in common:
        yield _flag_entry(flags[common_name], settings_class)
    if settings_class is RunSettings:
        replaced = " ".join(f"--{chosen}" for chosen in CHOSEN_BY_AUTO)
        yield _paragraph("auto replaces the defaults of these flags, but keeps any that you give:")
        yield wrap(replaced, text_width(sys.stdout), first="  ", indent="  ")
    if len(flags) > len(common):
        yield f"\n`transformer-xl {name} --helpfull` lists all {len(flags)} flags."


def all_flags(settings_class: type[CommandSettings]) -> Iterator[str]:
    """Yields the rest of a command's --helpfull."""
    for group in flag_groups(settings_class):
        yield _paragraph(f"{group.title}. {group.note}" if group.note else f"{group.title}:")
        for flag in group.flags:
            yield _flag_entry(flag, settings_class)


def flag_groups(settings_class: type[CommandSettings]) -> Iterator[FlagGroup]:
    """Yields a command's flags in their groups."""
    unlisted = settings_class.flags()  # Two groups may have a flag in common.
    for group in settings_class.groups().values():
        flags = [unlisted.pop(name) for name in group.flags() if name in unlisted]
        heading = (inspect.getdoc(group) or "").splitlines()[0]
        title, _, note = heading.partition(". ")
        if flags:
            yield FlagGroup(title.rstrip("."), note, flags)


def flag_name(flag: Flag) -> str:
    return f"--[no]{flag.name}" if flag.kind is bool else f"--{flag.name}"


def flag_meaning(flag: Flag) -> str:
    """Returns a flag's help, with its choices and the rules for giving it."""
    sentences = [flag.help]
    if flag.choices:
        sentences.append(f"One of {', '.join(flag.choices)}.")
    if flag.repeated:
        sentences.append("Can be repeated.")
    if flag.needs:
        sentences.append(f"Needs --{flag.needs}.")
    return " ".join(sentences)


def as_typed(value: Any) -> str:
    """Returns a setting's value as it is typed on the command line."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value)


def _command_list(summaries: Mapping[str, str]) -> Iterator[str]:
    yield "\nCommands:"
    for name, summary in summaries.items():
        yield f"  {name:10}{summary}"


def _examples(command_lines: Sequence[str]) -> Iterator[str]:
    yield "\nExamples:" if len(command_lines) > 1 else "\nExample:"
    for command_line in command_lines:
        yield f"  transformer-xl {command_line}"


def _paragraph(text: str) -> str:
    return "\n" + wrap(text, text_width(sys.stdout))


def _flag_entry(flag: Flag, settings_class: type[CommandSettings]) -> str:
    """Returns a flag's name, and beside it the flag's meaning and default."""
    text = f"{flag_meaning(flag)} {_default_sentence(flag, settings_class)}"
    name = f"  {flag_name(flag)} "
    indent = " " * _HELP_COLUMN
    width = text_width(sys.stdout)
    if len(name) > _HELP_COLUMN:
        return f"{name.rstrip()}\n{wrap(text, width, first=indent, indent=indent)}"
    return wrap(text, width, first=name.ljust(_HELP_COLUMN), indent=indent)


def _default_sentence(flag: Flag, settings_class: type[CommandSettings]) -> str:
    """Says which value the command uses if `flag` is left out."""
    flags = settings_class.flags()
    trains = "train_steps" in flags
    loads_a_model = "eval_ckpt_path" in flags and not trains
    default = as_typed(flag.default)
    if flag.kind is bool:
        default = "on" if flag.default else ""  # A switch is off unless its help says otherwise.
    if loads_a_model and flag.recorded == "for_every_command":
        return "Default: the model's."
    if loads_a_model and flag.recorded == "for_resume_and_eval" and default:
        return f"Default: the training run's, or else {default}."
    if trains and flag.name in CHOSEN_BY_AUTO:
        return f"Chosen by auto; otherwise {default}." if default else "Chosen by auto."
    return f"Default: {default}." if default else ""

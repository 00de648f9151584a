"""How a setting is declared. One dataclass field gives its flag, its help and its valid values:

    class DropoutConfig(Settings):
        dropout: float = setting(0.1, "Dropout rate.", minimum=0, below=1)

The same checks then apply to the command line, to Python's arguments and to model.json.
"""

import contextlib
import dataclasses
import functools
import operator
import os
import reprlib
import sys
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from typing_extensions import Self, dataclass_transform

from ..system.errors import UserError

T = TypeVar("T")
FlagValues = dict[str, Any]  # The values of some flags, by the flags' names.

# A run records its flags in its model folder. This says which later commands inherit a flag.
Recorded = Literal[
    "for_every_command",  # All that use the weights, including fine-tuning.
    "for_resume_and_eval",
    "for_resume",
    "for_resume_but_not_portable",  # The flag describes the machine, and not the run.
    "for_information",  # No command inherits the flag: its work is done by the first checkpoint.
    "never",
]
_KIND_NAMES = {int: "a whole number", float: "a number", str: "text"}


def setting(default: T, help: str, **rules: Any) -> T:
    """Declares a dataclass field that is also a flag. `rules` are fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclasses.dataclass(frozen=True)
class Flag:
    """Everything that is known about one setting."""

    name: str
    kind: type  # bool, int, float or str.
    is_list: bool  # Whether its value is a tuple of that kind, typed with commas between the items.
    default: Any
    help: str
    recorded: Recorded
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    choices: Sequence[str] = ()
    repeated: bool = False  # Whether the list is typed as one flag for each item instead.
    path: bool = False  # Whether it names a file or a folder.
    needs: str | None = None  # Another flag, without which this one is refused.

    @property
    def is_portable(self) -> bool:
        """Whether its value means the same on another machine."""
        return not self.path and self.recorded != "for_resume_but_not_portable"

    def read(self, value: Any) -> Any:
        """Converts and checks a value that was typed on the command line or passed from Python."""
        if self.is_list:
            value = tuple(self._convert(item) for item in self._items_of(value))
        else:
            value = self._convert(value)
        self.check(value)
        return as_path(value) if self.path else value

    def _items_of(self, value: Any) -> Sequence[Any]:
        if isinstance(value, str) and not self.repeated:
            return value.strip("[] ").replace(",", " ").split()
        return value if isinstance(value, list | tuple) else [value]

    def _convert(self, value: Any) -> Any:
        """Returns one value as this flag's kind where it can. `check` refuses the rest."""
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if type(value) is int and self.repeated:  # The number of a column, as in text_field=2.
            return str(value)
        if isinstance(value, str) and self.kind in (int, float):
            with contextlib.suppress(ValueError):
                return self.kind(value)
        return _without_numpy(value)

    def check(self, value: Any) -> None:
        """Raises a UserError if `value` has the wrong type or is out of range."""
        if value is None and self.default is None:
            return
        if self.is_list and not isinstance(value, tuple | list):
            raise UserError(f"--{self.name} must be a list, not {reprlib.repr(value)}.")
        for item in value if self.is_list else [value]:
            item = _without_numpy(item)
            requirement = self._unmet_type(item) or self._unmet_limit(item)
            if requirement:
                raise UserError(f"--{self.name} must be {requirement}, not {reprlib.repr(item)}.")

    def _unmet_type(self, value: Any) -> str | None:
        """Returns what `value` should be, such as "a whole number", or None if it is that."""
        if self.kind is bool:
            return None if isinstance(value, int) and value in (0, 1) else "true or false"
        allowed_types = (int, float) if self.kind is float else (self.kind,)
        if type(value) not in allowed_types:
            return _KIND_NAMES[self.kind]
        if self.kind is float and not abs(value) <= sys.float_info.max:
            return "a finite number"
        if self.path and not is_path(value):
            return "a valid path"
        return None

    def _unmet_limit(self, value: Any) -> str | None:
        """Returns a limit that `value` breaks, such as "at least 1", or None."""
        if self.choices and value not in self.choices:
            return "one of " + ", ".join(self.choices)
        for phrase, limit, holds in (
            ("at least", self.minimum, operator.ge),
            ("at most", self.maximum, operator.le),
            ("above", self.above, operator.gt),
            ("below", self.below, operator.lt),
        ):
            if limit is not None and not holds(value, limit):
                return f"{phrase} {limit}"
        return None


@dataclass_transform(frozen_default=True)
class Frozen:
    """Makes every subclass a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True)


class Settings(Frozen):
    """A group of settings.

    The first line of a subclass's docstring is shown by --helpfull. It has the group's title, which
    no other group may have, and then perhaps a sentence on all of the group's flags.
    """

    RECORDED: ClassVar[Recorded] = "for_resume"  # Unless a setting says otherwise.

    def __post_init__(self) -> None:
        for name, flag in self.flags().items():
            flag.check(getattr(self, name))

    @classmethod
    @functools.cache
    def flags(cls) -> dict[str, Flag]:
        """Returns a `Flag` for each field that was declared with `setting`."""
        annotations = typing.get_type_hints(cls)
        flags = {}
        for field in dataclasses.fields(cls):
            if field.metadata:
                kind, is_list = _kind_of(annotations[field.name])
                rules = {"recorded": cls.RECORDED, **field.metadata}
                flags[field.name] = Flag(field.name, kind, is_list, field.default, **rules)
        return flags

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> FlagValues:
        """Returns those of `values` that belong to this group."""
        return {name: values[name] for name in cls.flags() if name in values}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Makes this group from those of `values` that belong to it, and from its defaults."""
        return cls(**cls.among(values))


def _kind_of(annotation: Any) -> tuple[type, bool]:
    """Returns (int, False) for `int` or `int | None`, and (int, True) for `tuple[int, ...]`."""
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is tuple:
        return typing.get_args(annotation)[0], True
    return annotation, False


def _without_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def is_path(value: Any) -> bool:
    """Returns whether `value` is text that the operating system accepts as a path."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def as_path(text: str) -> str:
    """Expands a leading `~`, which a shell leaves alone in `--flag=~/x`."""
    path = os.path.expanduser(text)  # noqa: PTH111
    # A `~` that names no user is part of a file's name. Nothing later may try to expand it again.
    return str(Path(path).absolute()) if path.startswith("~") else path


def lists_to_tuples(values: Mapping[str, Any]) -> FlagValues:
    """Converts values that were read from JSON, which has lists where settings have tuples."""
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in values.items()
    }


def without(values: Mapping[str, Any], names: Collection[str]) -> FlagValues:
    """Returns a copy of `values` that lacks `names`."""
    return {name: value for name, value in values.items() if name not in names}

"""How a setting is declared: one dataclass field gives its flag, its help and its valid range."""

import contextlib
import dataclasses
import functools
import operator
import os
import reprlib
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from typing_extensions import Self, dataclass_transform

from ..system.errors import UserError

T = TypeVar("T")
# Which later commands take a flag that they leave out from the model folder.
Kept = Literal[
    "model",  # All that use the weights, a warm start too.
    "eval",  # A resume, and an evaluation.
    "run",  # A resume.
    "machine",  # A resume, though it is no part of the recipe.
    "start",  # A run that starts again. After its first checkpoint, the flag has done its work.
    "never",
]


def setting(default: T, help: str, **rules: Any) -> T:
    """A field that is also a flag. The `rules` are fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    kind: type  # bool, int, float or str.
    many: bool  # A tuple of that kind, typed with commas between its items.
    default: Any
    help: str
    kept: Kept
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    choices: Sequence[str] = ()
    repeated: bool = False  # Its items are typed as one flag each.
    path: bool = False
    needs: str | None = None  # It is refused while that flag is off.

    @property
    def is_recipe(self) -> bool:
        """Whether it means the same on another machine."""
        return not self.path and self.kept != "machine"

    def read(self, value: Any) -> Any:
        """The setting for a value that was typed or passed, checked."""
        if self.many and isinstance(value, str) and not self.repeated:
            value = value.strip("[] ").replace(",", " ").split()
        items = value if self.many and isinstance(value, list | tuple) else [value]
        self.check(value := tuple(map(self._plain, items)) if self.many else self._plain(value))
        return as_path(value) if self.path else value

    def _plain(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if type(value) is int and self.repeated:  # The number of a column.
            return str(value)
        if isinstance(value, str) and self.kind in (int, float):
            with contextlib.suppress(ValueError):  # `check` names what is wrong with it.
                return self.kind(value)
        return value.item() if isinstance(value, np.generic) else value

    def check(self, value: Any) -> None:
        """Refuses a value of the wrong type or out of range, from a flag, JSON or Python."""
        if value is None and self.default is None:
            return
        if self.many and not isinstance(value, tuple | list):
            raise UserError(f"--{self.name} must be a list, not {reprlib.repr(value)}.")
        for item in value if self.many else [value]:
            if need := self._unmet(item.item() if isinstance(item, np.generic) else item):
                raise UserError(f"--{self.name} must be {need}, not {reprlib.repr(item)}.")

    def _unmet(self, value: Any) -> str | None:
        if self.kind is bool:
            return None if isinstance(value, int) and value in (0, 1) else "true or false"
        if type(value) is not self.kind and (type(value), self.kind) != (int, float):
            return {int: "a whole number", float: "a number", str: "text"}[self.kind]
        if self.kind is float and not abs(value) <= sys.float_info.max:
            return "a finite number"
        if self.choices and value not in self.choices:
            return "one of " + ", ".join(self.choices)
        for phrase, bound, holds in (
            ("at least", self.minimum, operator.ge),
            ("at most", self.maximum, operator.le),
            ("above", self.above, operator.gt),
            ("below", self.below, operator.lt),
        ):
            if bound is not None and not holds(value, bound):
                return f"{phrase} {bound}"
        return "a name that a file can have" if self.path and not is_path(value) else None


@dataclass_transform(frozen_default=True)
class Frozen:
    """Every subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True)


class Settings(Frozen):
    """A group of settings. The first line of a subclass's docstring is its heading in --help."""

    KEPT: ClassVar[Kept] = "run"

    def __post_init__(self) -> None:
        for name, flag in self.flags().items():
            flag.check(getattr(self, name))

    @classmethod
    @functools.cache
    def flags(cls) -> dict[str, Flag]:
        found, hints = {}, typing.get_type_hints(cls)
        for field in filter(lambda field: field.metadata, dataclasses.fields(cls)):
            hint, rules = hints[field.name], {"kept": cls.KEPT, **field.metadata}
            hint = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
            kind, *rest = typing.get_args(hint) or [hint]
            found[field.name] = Flag(field.name, kind, bool(rest), field.default, **rules)
        return found

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that are this group's."""
        return {name: values[name] for name in cls.flags() if name in values}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.among(values))


def is_path(value: Any) -> bool:
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeError:
        return False


def as_path(text: str) -> str:
    """A shell leaves the `~` of `--flag=~/x` alone. One that names no user is part of a name."""
    path = os.path.expanduser(text)  # noqa: PTH111
    return str(Path(path).absolute()) if path.startswith("~") else path


def from_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has lists where settings have tuples."""
    return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}

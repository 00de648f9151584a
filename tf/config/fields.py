"""How a setting is declared: one dataclass field gives its flag, its help and its valid range."""

import contextlib
import dataclasses
import functools
import numbers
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

from ..errors import UserError

T = TypeVar("T")
# Which later commands take a flag that they leave out from the model folder.
Kept = Literal[
    "model",  # All that use the weights, a warm start too.
    "eval",  # A resume, and an evaluation.
    "run",  # A resume.
    "start",  # A run that starts again. After its first checkpoint, the flag has done its work.
    "never",
]

_BOUNDS = {
    "at least": operator.ge,
    "at most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}
_KINDS: dict[type, tuple[type, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


def setting(
    default: T,
    help: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: Sequence[str] | None = None,
    repeated: bool = False,
    path: bool = False,
    kept: Kept | None = None,
    needs: str | None = None,
) -> T:
    """A field that is also a flag: a bool, int, float, str or tuple of one, optionally None.

    A tuple is typed with commas between its items or, if `repeated`, as one flag for each.
    `kept` replaces its group's `KEPT`. It is refused while the flag that it `needs` is off.
    """
    bounds = dict(zip(_BOUNDS, (minimum, maximum, above, below), strict=True))
    metadata = {"help": help, "bounds": bounds, "choices": choices, "repeated": repeated}
    metadata |= {"path": path, "kept": kept, "needs": needs}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Flag:
    """What a group's field says of itself. `kind` is its annotation, without `| None`."""

    name: str
    kind: Any
    default: Any
    help: str
    bounds: Mapping[str, float | None]
    choices: Sequence[str] | None
    repeated: bool
    path: bool
    kept: Kept
    needs: str | None

    def read(self, value: Any) -> Any:
        """The setting for a value that was typed or passed, checked."""
        if typing.get_origin(self.kind) is tuple:
            if isinstance(value, str) and not self.repeated:
                value = [item for item in value.strip("[] ").split(",") if item.strip()]
            items = value if isinstance(value, list | tuple) else [value]
            value = tuple(self._read_one(item, typing.get_args(self.kind)[0]) for item in items)
        else:
            value = self._read_one(value, self.kind)
        self.check(value)
        return as_path(value) if self.path else value

    def _read_one(self, value: Any, kind: type) -> Any:
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        with contextlib.suppress(ValueError):  # `check` names what is wrong with it.
            value = kind(value) if isinstance(value, str) and kind in (int, float) else value
        return value.item() if isinstance(value, np.generic) else value

    def check(self, value: Any) -> None:
        """Refuses a value of the wrong type or out of range, from a flag, JSON or Python."""
        if value is None and self.default is None:
            return
        items, kind = [value], self.kind
        if typing.get_origin(kind) is tuple:
            if not isinstance(value, tuple | list):
                raise UserError(f"--{self.name} must be a list, not {reprlib.repr(value)}.")
            items, kind = list(value), typing.get_args(kind)[0]
        for item in items:
            if need := _wrong_type(item, kind) or self._unmet(item):
                raise UserError(f"--{self.name} must be {need}, not {reprlib.repr(item)}.")

    def _unmet(self, value: Any) -> str | None:
        if self.choices and value not in self.choices:
            return "one of " + ", ".join(self.choices)
        if self.path and not is_path(value):
            return "a name that a file can have"
        for phrase, bound in self.bounds.items():
            if bound is not None and not _BOUNDS[phrase](value, bound):
                return f"{phrase} {bound}"
        return None


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings. The first line of a subclass's docstring is its heading in --help."""

    KEPT: ClassVar[Kept] = "run"

    def __post_init__(self) -> None:
        self.check_ranges(vars(self))

    @classmethod
    def check_ranges(cls, values: Mapping[str, Any]) -> None:
        for name, flag in cls.flags().items():
            flag.check(values.get(name, flag.default))

    @classmethod
    @functools.cache
    def flags(cls) -> dict[str, Flag]:
        found, hints = {}, typing.get_type_hints(cls)
        for field in filter(lambda field: field.metadata, dataclasses.fields(cls)):
            hint, said = hints[field.name], dict(field.metadata)
            kind = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
            said["kept"] = said["kept"] or cls.KEPT
            found[field.name] = Flag(field.name, kind, field.default, **said)
        return found

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that are this group's."""
        return {name: values[name] for name in cls.flags() if name in values}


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


def _wrong_type(value: Any, kind: type) -> str | None:
    if kind is bool:
        return None if isinstance(value, np.bool_ | int) and value in (0, 1) else "true or false"
    accepted, name = _KINDS[kind]
    if isinstance(value, bool) or not isinstance(value, accepted):
        return name
    return "a finite number" if kind is float and not abs(value) <= sys.float_info.max else None  # type: ignore[arg-type]

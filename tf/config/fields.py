"""How a setting is declared: one dataclass field gives its flag, its help and its valid range."""

import dataclasses
import functools
import numbers
import operator
import reprlib
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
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
_annotations: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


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


def flag_fields(group: type["Settings"]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(group) if "help" in field.metadata]


def value_type(group: type["Settings"], name: str) -> Any:
    """A setting's annotation, without its `| None`."""
    hint = _annotations(group)[name]
    return typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint


def names_a_path(flag: str) -> bool:
    return flag.endswith(
        ("_dir", "_path", "_file", "input", "output", "token_losses", "vocabulary")
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    """A group of settings. The first line of a subclass's docstring is its heading in --help."""

    KEPT: ClassVar[Kept] = "run"

    def __post_init__(self) -> None:
        self.check_ranges(vars(self))

    @classmethod
    def check_ranges(cls, values: Mapping[str, Any]) -> None:
        """Refuses a value of the wrong type or out of range, from a flag, JSON or Python."""
        for field in flag_fields(cls):
            value, kind = values.get(field.name, field.default), value_type(cls, field.name)
            if value is None and field.default is None:
                continue
            items = [value]
            if typing.get_origin(kind) is tuple:
                if not isinstance(value, tuple | list):
                    raise UserError(f"--{field.name} must be a list, not {reprlib.repr(value)}.")
                items, kind = list(value), typing.get_args(kind)[0]
            for item in items:
                if need := _wrong_type(item, kind) or _unmet(item, field):
                    raise UserError(f"--{field.name} must be {need}, not {reprlib.repr(item)}.")


def _wrong_type(value: Any, kind: type) -> str | None:
    if kind is bool:
        return None if isinstance(value, np.bool_ | int) and value in (0, 1) else "true or false"
    accepted, name = _KINDS[kind]
    if isinstance(value, bool) or not isinstance(value, accepted):
        return name
    return "a finite number" if kind is float and not abs(value) <= sys.float_info.max else None  # type: ignore[arg-type]


def _unmet(value: Any, field: dataclasses.Field[Any]) -> str | None:
    choices = field.metadata["choices"]
    if choices and value not in choices:
        return "one of " + ", ".join(choices)
    for phrase, bound in field.metadata["bounds"].items():
        if bound is not None and not _BOUNDS[phrase](value, bound):
            return f"{phrase} {bound}"
    return None

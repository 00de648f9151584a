"""Reads the plain data in a pickle without unpickling it: nothing is imported or called."""

import itertools
import pickletools
from typing import IO, Any

MAX_INSTRUCTIONS = 10_000_000  # Enough for a vocabulary of a million words.
_LITERALS = {"str", "bytes_or_str", "int", "int_or_bool"}


class Call(dict[str, Any]):
    """What calling `name` would have made, with the items set on it, as an OrderedDict has."""

    __slots__ = ("arguments", "name")

    def __init__(self, name: Any, arguments: Any) -> None:
        self.name, self.arguments = name if isinstance(name, str) else "", arguments


def read_pickle(stream: IO[bytes]) -> Any:
    """The next object in `stream`. Raises ValueError if there is none.

    Strings, integers, booleans, lists, tuples, and dicts with string keys come back as they were.
    A class or function becomes its dotted name, a persistent id becomes its content, and a call
    becomes a `Call`. Anything else becomes an empty dict.
    """
    try:
        return _follow(stream)
    except (LookupError, EOFError, MemoryError, OverflowError) as error:
        raise ValueError(f"malformed pickle: {type(error).__name__}") from None


def _follow(stream: IO[bytes]) -> Any:
    """Follows one pickle's stack, which `pickletools` describes for every instruction."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    for op, argument, _ in itertools.islice(pickletools.genops(stream), MAX_INSTRUCTIONS):
        if op.name == "STOP":
            return stack[-1]
        if op.name == "MARK":
            marks.append(len(stack))
        elif op.name == "MEMOIZE" or op.name.endswith("PUT"):
            memo[len(memo) if argument is None else int(argument)] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo[int(argument or 0)])
        else:
            start = len(stack) - len(op.stack_before)
            if pickletools.markobject in op.stack_before:
                start = marks.pop() - op.stack_before.index(pickletools.markobject)
            stack[start:] = [_result(op, argument, stack[start:]) for _ in op.stack_after]
    raise ValueError(f"a pickle of more than {MAX_INSTRUCTIONS:,} instructions")


def _result(op: pickletools.OpcodeInfo, argument: Any, operands: list[Any]) -> Any:
    if op.stack_after[0].name in _LITERALS:
        return argument
    if op.name in ("NEWTRUE", "NEWFALSE"):
        return op.name == "NEWTRUE"
    if op.name.endswith("LIST"):
        return operands
    if "TUPLE" in op.name:
        return tuple(operands)
    if op.name == "GLOBAL":
        return argument.replace(" ", ".")
    if op.name == "STACK_GLOBAL":
        return ".".join(part[:100] for part in operands if isinstance(part, str))
    if op.name == "REDUCE":
        name, arguments = operands
        return Call(name, arguments)
    if not op.name.startswith(("APPEND", "SETITEM", "BUILD", "BINPERSID")):
        return {}
    target, *items = operands
    if op.name.startswith("APPEND") and isinstance(target, list):
        target.extend(items)
    if op.name.startswith("SETITEM") and isinstance(target, dict):
        pairs = zip(items[::2], items[1::2], strict=True)
        target.update(pair for pair in pairs if isinstance(pair[0], str))
    return target

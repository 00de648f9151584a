"""Reads the plain data in a pickle without unpickling it, so that nothing is imported or called.

A pickle is a program for a stack machine. `pickletools` parses its instructions, and knows how many
values each one pops and pushes. This module follows the instructions that build plain data, and
pushes a placeholder for the result of any other.
"""

import itertools
import pickletools
from typing import IO, Any

MAX_INSTRUCTIONS = 10_000_000  # Enough for a vocabulary of a million words.

_LITERAL_TYPES = {"str", "bytes_or_str", "int", "int_or_bool"}  # As `pickletools` names them.
_BOOLEANS = {"NEWTRUE": True, "NEWFALSE": False}
_LONGEST_NAME = 100


class Call(dict[str, Any]):
    """Stands for the result of a call that was not made.

    It is a dict so that it can hold the items that the pickle sets on it, as on an OrderedDict.
    """

    __slots__ = ("arguments", "name")

    def __init__(self, name: Any, arguments: Any) -> None:
        self.name = name if isinstance(name, str) else ""
        self.arguments = arguments


def read_pickle(stream: IO[bytes]) -> Any:
    """Returns the next object in `stream`, or raises ValueError if there is none.

    Strings, integers, booleans, lists, tuples, and dicts with string keys come back as they were.
    A class or function becomes its dotted name, a persistent id becomes its content, and a call
    becomes a `Call`. Anything else becomes an empty dict.
    """
    machine = _StackMachine()
    instructions = itertools.islice(pickletools.genops(stream), MAX_INSTRUCTIONS)
    try:
        for opcode, argument, _ in instructions:
            if opcode.name == "STOP":
                return machine.stack[-1]
            machine.execute(opcode, argument)
    except (LookupError, EOFError, MemoryError, OverflowError) as error:
        raise ValueError(f"malformed pickle: {type(error).__name__}") from None
    raise ValueError(f"a pickle of more than {MAX_INSTRUCTIONS:,} instructions")


class _StackMachine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []  # The heights of the stack at which lists of operands start.
        self._memo: dict[int, Any] = {}  # The values that the pickle refers to again.

    def execute(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        """Follows one instruction."""
        if opcode.name == "MARK":
            self._marks.append(len(self.stack))
        elif opcode.name == "MEMOIZE":
            self._memo[len(self._memo)] = self.stack[-1]
        elif opcode.name.endswith("PUT"):
            self._memo[argument] = self.stack[-1]
        elif opcode.name.endswith("GET"):
            self.stack.append(self._memo[argument])
        else:
            operands = self._pop_operands(opcode)
            for _ in opcode.stack_after:
                self.stack.append(_result(opcode, argument, operands))

    def _pop_operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        expected = opcode.stack_before
        if pickletools.markobject in expected:  # It takes all above the mark, and some below.
            start = self._marks.pop() - expected.index(pickletools.markobject)
        else:
            start = len(self.stack) - len(expected)
        operands = self.stack[start:]
        del self.stack[start:]
        return operands


def _result(opcode: pickletools.OpcodeInfo, argument: Any, operands: list[Any]) -> Any:
    """Returns the value that an instruction pushes."""
    name = opcode.name
    if opcode.stack_after[0].name in _LITERAL_TYPES:
        return argument
    if name in _BOOLEANS:
        return _BOOLEANS[name]
    if name.endswith("LIST"):
        return operands
    if "TUPLE" in name:
        return tuple(operands)
    if name == "GLOBAL":
        return argument.replace(" ", ".")
    if name == "STACK_GLOBAL":
        return ".".join(part[:_LONGEST_NAME] for part in operands if isinstance(part, str))
    if name == "REDUCE":
        function, arguments = operands
        return Call(function, arguments)
    if name.startswith(("APPEND", "SETITEM", "BUILD", "BINPERSID")):
        return _updated_first_operand(name, operands)
    return {}


def _updated_first_operand(instruction: str, operands: list[Any]) -> Any:
    """Returns the first operand. If it is a list or a dict, the others may be added to it."""
    target, *items = operands
    if instruction.startswith("APPEND") and isinstance(target, list):
        target.extend(items)
    if instruction.startswith("SETITEM") and isinstance(target, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            if isinstance(key, str):
                target[key] = value
    return target

"""What each line of a function names, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_GLOBALS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_PADDING = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP"}
_TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr"}
# These reach attributes whose names the code does not spell out.
_REFLECTIVE_GLOBALS = {"vars", "dir", "attrgetter", "methodcaller"}
_REFLECTIVE_ATTRIBUTES = {"__dict__", "__getattribute__", "__getattr__", "__reduce_ex__", "attrgetter", "methodcaller"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{\w*\.\w")  # as in "{0.name}".format(value)
_CONTAINER_TYPES = {"list", "tuple", "dict", "set", "str"}


@dataclass
class Line:
    attributes: set[str] = field(default_factory=set)  # and strings that may serve as names
    globals: set[str] = field(default_factory=set)
    imports: set[tuple[str, int]] = field(default_factory=set)  # each with its number of leading dots
    is_reflective: bool = False
    reads: set[str] = field(default_factory=set)  # the attributes that it reads of something other than `self`
    calls: set[str] = field(default_factory=set)  # the methods that it calls
    # The local variables whose exact type it asks for. None stands for any other expression.
    typed: set[str | None] = field(default_factory=set)


def _strings_in(constant: Any) -> Iterator[str]:
    if isinstance(constant, str) and constant.isidentifier():
        yield constant
    elif isinstance(constant, (tuple, frozenset)):
        yield from itertools.chain.from_iterable(map(_strings_in, constant))


def _is_local(instruction: dis.Instruction) -> bool:
    is_load = instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return is_load and isinstance(instruction.argval, str)


def _after_operand(instructions: Sequence[dis.Instruction], at: int) -> int:
    """Skips one variable or constant, with the attributes that are read from it."""
    if not _is_local(instructions[at]) and instructions[at].opname not in ("LOAD_GLOBAL", "LOAD_CONST"):
        return at
    at += 1
    while instructions[at].opname == "LOAD_ATTR":
        at += 1
    return at


def _spells_out_name(instructions: Sequence[dis.Instruction], at: int) -> bool:
    """Whether the call that begins here is like `getattr(a.b, "name", default)`."""
    name = _after_operand(instructions, at + 1)
    if name == at + 1 or instructions[name].opname != "LOAD_CONST":
        return False
    return instructions[_after_operand(instructions, name + 1)].opname == "CALL"


def _typed_by(instructions: Sequence[dis.Instruction], at: int) -> set[str | None]:
    """For the `type` that is loaded here."""
    if instructions[at].opname == "LOAD_GLOBAL" and not instructions[at].arg & 1:  # type: ignore[operator]
        return set()  # it is not called, as in isinstance(x, type)
    call = _after_operand(instructions, at + 1)
    if instructions[call].opname != "CALL" or not _is_local(instructions[at + 1]):
        return {None}
    if instructions[call + 1].opname == "LOAD_GLOBAL" and instructions[call + 1].argval in _CONTAINER_TYPES:
        return set()
    variable = instructions[at + 1].argval
    return set() if variable == "self" else {variable if call == at + 2 else None}


def _note_attribute(line: Line, instruction: dis.Instruction, owner: dis.Instruction) -> None:
    name = instruction.argval
    line.attributes.add(name)
    line.is_reflective |= name in _REFLECTIVE_ATTRIBUTES
    if owner.argval not in ("self", "autograd", "func"):
        line.reads.add(name)
        if name == "__class__":
            line.typed.add(owner.argval if _is_local(owner) else None)
    if instruction.opname == "LOAD_METHOD" or "self" in instruction.argrepr.replace(name, ""):
        line.calls.add(name)


@functools.lru_cache(maxsize=4096)
def lines_of(code: types.CodeType) -> dict[int | None, Line]:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    lines: dict[int | None, Line] = defaultdict(Line)
    for at, instruction in enumerate(instructions):
        line, name = lines[instruction.positions and instruction.positions.lineno], instruction.argval
        if instruction.opname in _ATTRIBUTES:
            _note_attribute(line, instruction, instructions[at - 1])
        elif instruction.opname in _GLOBALS:
            line.globals.add(name)
            line.is_reflective |= name in _REFLECTIVE_GLOBALS
            line.is_reflective |= name in _TAKE_A_NAME and not _spells_out_name(instructions, at)
            if name == "type":
                line.typed |= _typed_by(instructions, at)
        elif instruction.opname == "IMPORT_NAME":
            line.imports.add((name, instructions[at - 2].argval))
        elif instruction.opname == "MATCH_CLASS":  # its patterns read attributes, and test types
            line.is_reflective = True
            line.typed.add(None)
        elif instruction.opname == "LOAD_CONST":
            line.attributes.update(_strings_in(name))
            line.is_reflective |= isinstance(name, str) and bool(_FIELD_WITH_ATTRIBUTE.search(name))
    return dict(lines)

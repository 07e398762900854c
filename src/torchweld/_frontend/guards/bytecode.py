"""What each block of a function names, read from its bytecode. A block is a run of instructions within one line."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"}
_GLOBALS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}  # the last two from Python 3.14
_PADDING = {"EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP"}
_TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr"}
# These reach attributes whose names the code does not spell out.
_REFLECTIVE_GLOBALS = {"vars", "dir", "getmembers"}
_REFLECTIVE_ATTRIBUTES = {"__dict__", "__getattribute__", "__getattr__", "__reduce_ex__", "getmembers"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{\w*\.\w")  # as in "{0.name}".format(value)
LONGEST_NAME = 100


@dataclass(eq=False)
class Block:
    attributes: set[str] = field(default_factory=set)  # and strings that may serve as names
    globals: set[str] = field(default_factory=set)
    imports: set[tuple[str, int]] = field(default_factory=set)  # each with its number of leading dots
    is_reflective: bool = False
    # Each attribute that it reads, after the variable and the attributes that lead to its owner, if it is that simple.
    reads: set[tuple[str, ...]] = field(default_factory=set)
    is_true_or_false: bool = False  # it has a test such as `flag is True`


class Blocks(NamedTuple):
    by_offset: dict[int, Block]
    by_line: dict[int | None, list[Block]]
    catches_errors: bool


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str) and len(constant) <= LONGEST_NAME:
        yield constant
    elif isinstance(constant, (tuple, frozenset)):
        yield from itertools.chain.from_iterable(map(_strings_in, constant))


def _is_variable(instruction: dis.Instruction) -> bool:
    is_load = instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
    return is_load and isinstance(instruction.argval, str)


def _after_operand(instructions: Sequence[dis.Instruction], at: int) -> int:
    """Skips one variable or constant, with the attributes that are read from it."""
    if not _is_variable(instructions[at]) and instructions[at].opname not in _CONSTANTS:
        return at
    at += 1
    while instructions[at].opname == "LOAD_ATTR":
        at += 1
    return at


def _spelt_out_name(instructions: Sequence[dis.Instruction], at: int) -> str | None:
    """The name, if the call that begins here is like `getattr(a.b, "name", default)`."""
    name = _after_operand(instructions, at + 1)
    if name == at + 1 or instructions[name].opname != "LOAD_CONST":
        return None
    is_whole = instructions[_after_operand(instructions, name + 1)].opname == "CALL"
    return str(instructions[name].argval) if is_whole else None


def _owner_before(instructions: Sequence[dis.Instruction], at: int) -> tuple[str, ...]:
    """Of the operand that ends before this instruction: `a.b` as ("a", "b"), and anything else as ()."""
    start = at - 1
    while instructions[start].opname == "LOAD_ATTR":
        start -= 1
    is_straight = not any(each.is_jump_target for each in instructions[start + 1 : at + 1])
    return (
        tuple(each.argval for each in instructions[start:at])
        if is_straight and _is_variable(instructions[start])
        else ()
    )


def _note(block: Block, instructions: Sequence[dis.Instruction], at: int) -> None:
    kind, name = instructions[at].opname, instructions[at].argval
    if kind in _ATTRIBUTES:
        block.attributes.add(name)
        block.is_reflective |= name in _REFLECTIVE_ATTRIBUTES
        block.reads.add((*_owner_before(instructions, at), name))
    elif kind in _GLOBALS:
        block.globals.add(name)
        block.is_reflective |= name in _REFLECTIVE_GLOBALS
        if name in _TAKE_A_NAME and (spelt := _spelt_out_name(instructions, at)):
            block.reads.add((*_owner_before(instructions, _after_operand(instructions, at + 1)), spelt))
        else:
            block.is_reflective |= name in _TAKE_A_NAME
    elif kind == "IMPORT_NAME":
        block.imports.add((name, instructions[at - 2].argval))
    elif kind == "MATCH_CLASS":  # its patterns read attributes
        block.is_reflective = True
    elif kind in _CONSTANTS:
        block.attributes.update(_strings_in(name))
        block.is_reflective |= isinstance(name, str) and bool(_FIELD_WITH_ATTRIBUTE.search(name))
        block.is_true_or_false |= type(name) is bool and instructions[at + 1].opname == "IS_OP"


@functools.lru_cache(maxsize=4096)
def blocks_of(code: types.CodeType) -> Blocks:
    everything = list(dis.get_instructions(code))
    by_offset: dict[int, Block] = {}
    by_line: dict[int | None, list[Block]] = defaultdict(list)
    line: object = object()
    has_ended = True
    for instruction in everything:
        own_line = instruction.positions and instruction.positions.lineno
        if has_ended or instruction.is_jump_target or own_line != line:
            by_line[line := own_line].append(Block())
        by_offset[instruction.offset] = by_line[line][-1]
        has_ended = instruction.opcode in dis.hasjrel or instruction.opname == "IMPORT_NAME"
    instructions = [each for each in everything if each.opname not in _PADDING]
    for at, instruction in enumerate(instructions):
        _note(by_offset[instruction.offset], instructions, at)
    pairs = {(first.opname, second.opname) for first, second in itertools.pairwise(instructions)}
    catches = ("PUSH_EXC_INFO", "POP_TOP") in pairs or any(kind == "CHECK_EXC_MATCH" for kind, _ in pairs)
    return Blocks(by_offset, dict(by_line), catches)

"""Follows one thread through the blocks of the code that a forward runs."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import known
from .bytecode import Block, blocks_of
from .known import Code


def module_of(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def code_of(frame: types.FrameType | None) -> Code:
    """With AS_CALLER resolved."""
    is_inherited = False
    while frame is not None and (code := known.code_of(module_of(frame))) is Code.AS_CALLER:
        frame, is_inherited = frame.f_back, True
    return Code.PLUMBING if frame is None or (is_inherited and code is not Code.USER) else code


def place_of(frame: types.FrameType) -> str:
    """The nearest line that is the user's own, or else a library's."""
    while known.code_of(module_of(frame)) is Code.AS_CALLER and frame.f_back:
        frame = frame.f_back
    return f"{frame.f_code.co_qualname}, {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@contextmanager
def traced_by(function: Callable[..., Any] | None) -> Iterator[None]:
    outer = sys.gettrace()  # a debugger's, or a coverage tool's
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(outer)


@functools.cache
def steps_by_instruction() -> bool:
    """Some releases of Python cannot begin that in the middle of a call. Then a line's blocks are taken together."""
    events = []

    def step(frame: types.FrameType, event: str, arg: object) -> Any:
        events.append(event)
        frame.f_trace_opcodes = event != "call"
        return step

    with traced_by(step):
        (lambda: events and None)()
    return "opcode" in events


def stepper(code: types.CodeType, take: Callable[[types.FrameType, Block], None], is_fine: bool) -> Callable[..., Any]:
    """A trace function for frames of this code, which calls `take` before a block runs.

    Unless it `is_fine`, it takes all of a line's blocks when the line begins.
    """
    by_offset, by_line, _ = blocks_of(code)

    def step(frame: types.FrameType, event: str, arg: object) -> Any:
        if event == "line":
            blocks = by_line.get(frame.f_lineno, ())
            frame.f_trace_opcodes = is_fine and len(blocks) > 1
            for block in () if frame.f_trace_opcodes else blocks:
                take(frame, block)
        if frame.f_trace_opcodes and event in ("line", "opcode"):
            take(frame, by_offset[frame.f_lasti])
        return step

    return step

"""Watches the lines that one eager call runs, on its own thread, to learn what a capture of it would bake in."""

from __future__ import annotations

import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..._capture.errors import NeedsPython, Uncapturable
from .. import hooks
from . import known
from .bytecode import Line, lines_of
from .known import Code
from .reads import Reads

_PRINTS_A_TENSOR = (torch.Tensor.__repr__.__code__, torch.Tensor.__format__.__code__)
_FAKED = (torch.Tensor, int, float, torch.Size)  # a trace has other types in the place of these


def structure_of(module: nn.Module) -> Reads:
    """The submodules, their parameters and their hooks."""
    reads = Reads()
    for table in hooks.global_hook_tables():
        reads.watch_hooks(table, "the global hooks")
    reads.add_names(("_modules", "_parameters", "training", "forward"), by_user=False)
    reads.add_root(module, "self", by_user=False)
    return reads


def _module_of(frame: types.FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _code_of(frame: types.FrameType | None) -> Code:
    """With AS_CALLER resolved."""
    is_inherited = False
    while frame is not None and (code := known.code_of(_module_of(frame))) is Code.AS_CALLER:
        frame, is_inherited = frame.f_back, True
    return Code.PLUMBING if frame is None or (is_inherited and code is not Code.USER) else code


def _place_of(frame: types.FrameType) -> str:
    """The nearest line that is the user's own, or else a library's."""
    while known.code_of(_module_of(frame)) is Code.AS_CALLER and frame.f_back:
        frame = frame.f_back
    return f"{frame.f_code.co_qualname}, {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Observer:
    def __init__(self, module: nn.Module, on_obstacle: Callable[[], None]) -> None:
        self.reads = structure_of(module)
        self.obstacle: Uncapturable | None = None  # at which the watching stopped
        self.user_reads: set[str] = set()  # the attributes that the user's code read of anything but `self`
        self.user_calls: set[str] = set()
        self.user_globals: dict[int, dict[str, Any]] = {}  # of the user's code that calls isinstance
        self._module, self._on_obstacle = module, on_obstacle
        self._lines: dict[tuple[int, bool], dict[int | None, Line]] = {}  # those that have yet to run
        self._codes: list[types.CodeType] = []  # kept, since their ids are keys
        self._nested: set[int] = set()  # code that the call itself can make a function of
        self._imports: set[tuple[str, bool]] = set()
        self._apart: types.FrameType | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.gettrace()  # a debugger's, or a coverage tool's
        self._attempt(None, self.reads.add_names, ("_buffers",), False)
        self._attempt(None, self.reads.add_root, nn.Parameter, "Parameter", False)  # for patches to tensors' methods
        sys.settrace(None if self.obstacle else self._on_call)
        try:
            yield
        finally:
            if self.obstacle is None and sys.gettrace() != self._on_call:
                self.obstacle = NeedsPython("a debugger or another tracer took over during forward")
            sys.settrace(outer)

    def _attempt(self, frame: types.FrameType | None, step: Callable[..., None], *args: Any) -> None:
        """An error here must not reach the model's code."""
        try:
            step(*args)
        except Exception as error:
            kind = type(error) if isinstance(error, Uncapturable) else NeedsPython
            reason = str(error) if isinstance(error, Uncapturable) else f"forward's state cannot be read ({error!r})"
            self.obstacle = kind(f"{reason}, in {_place_of(frame)}" if frame else reason)
            sys.settrace(None)
            self._on_obstacle()

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if self._apart is not None:
            return None
        code, name = _code_of(frame), (_module_of(frame), frame.f_code.co_name)
        if code is Code.APART or name in known.CONSTANT_FUNCTIONS:
            self._apart, frame.f_trace_lines = frame, False
            return self._on_return_from_apart
        if name == ("torch._dynamo.eval_frame", "compile_wrapper") or name[0].startswith("torch._higher_order_ops"):
            self._attempt(frame.f_back, _fail, Uncapturable("forward calls a function that Dynamo compiles"))
        elif name[0] == "torch.random" or (frame.f_code in _PRINTS_A_TENSOR and _code_of(frame.f_back) is Code.USER):
            self._attempt(frame.f_back, _fail, NeedsPython(f"forward calls {'.'.join(name)}"))
        elif code is not Code.PLUMBING:
            if (id(frame.f_code), code is Code.USER) not in self._lines:
                self._attempt(frame, self._begin, frame.f_code, code is Code.USER)
            return self._on_users_line if code is Code.USER else self._on_librarys_line
        return None

    def _on_return_from_apart(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._apart = None
        return self._on_return_from_apart

    def _begin(self, code: types.CodeType, by_user: bool) -> None:
        self._codes.append(code)
        self._lines[id(code), by_user] = dict(lines_of(code))
        self._nested.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
        self._take_imports()
        is_known = self.reads.add_running(code, by_user) or id(code) in self._nested
        if by_user and not is_known and set(code.co_freevars) - {"__class__"} and not code.co_filename.startswith("<"):
            raise NeedsPython("forward calls a closure that it reaches in a way that no guard can follow")

    def _on_users_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "line" and self.obstacle is None:
            self._attempt(frame, self._take_line, frame, True)
        return self._on_users_line

    def _on_librarys_line(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        if event == "line" and self.obstacle is None and frame.f_lineno in self._lines[id(frame.f_code), False]:
            self._attempt(frame, self._take_line, frame, False)
        return self._on_librarys_line

    def _take_line(self, frame: types.FrameType, by_user: bool) -> None:
        self._take_imports()
        lines = self._lines[id(frame.f_code), by_user]
        line = lines.get(frame.f_lineno)
        if line is None:
            return
        is_own = known.code_of(_module_of(frame)) is Code.USER
        if not (is_own and line.typed):  # whose variables may hold something else next time
            del lines[frame.f_lineno]
        self.reads.add_names(line.attributes, by_user)
        self.reads.add_globals(frame, line.globals, by_user)
        for name, dots in line.imports:
            whole = importlib.util.resolve_name("." * dots + name, frame.f_globals.get("__package__"))
            self._imports |= {(whole, by_user), (whole.partition(".")[0], by_user)}
        if by_user and line.is_reflective:
            self.reads.make_reflective()
        if is_own:
            self._take_own_line(frame, line)

    def _take_imports(self) -> None:
        """A module can be read only after the line that imports it."""
        for name, by_user in [each for each in self._imports if each[0] in sys.modules]:
            self._imports.discard((name, by_user))
            self.reads.add_root(sys.modules[name], name, by_user)

    def _take_own_line(self, frame: types.FrameType, line: Line) -> None:
        self.user_reads |= line.reads
        self.user_calls |= line.calls
        if "isinstance" in line.globals:
            self.user_globals[id(frame.f_globals)] = frame.f_globals
        for name in line.reads & known.TENSOR_INTERNALS:
            raise NeedsPython(f"forward reads a tensor's {name}")
        if any(name is None or isinstance(frame.f_locals.get(name, 0), _FAKED) for name in line.typed):
            raise NeedsPython("forward asks for the exact type of what may be a tensor or a size")


def _fail(obstacle: Uncapturable) -> None:
    raise obstacle

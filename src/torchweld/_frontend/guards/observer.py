"""Watches the code that one eager call runs, on its own thread, to learn what a capture of it would bake in."""

from __future__ import annotations

import functools
import gc
import importlib.util
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._capture.errors import NeedsPython, Uncapturable
from ..._capture.patches import ABSENT, SIZE_BUILTINS
from . import known
from .bytecode import Block, blocks_of
from .known import Code
from .paths import Path
from .reads import Reads
from .stepping import code_of, module_of, place_of, stepper, steps_by_instruction, traced_by

_PRINTS_A_TENSOR = (torch.Tensor.__repr__.__code__, torch.Tensor.__format__.__code__)
_NOT_FOR_USERS = ("logging", "warnings", "importlib", "importlib.util", "importlib.metadata")


def structure_of(module: nn.Module) -> Reads:
    """The submodules, their parameters and their hooks."""
    reads = Reads()
    for table in _torch.global_hook_tables():
        reads.watch_hooks(table, "the global hooks")
    reads.add_names((_torch.MODULES, _torch.PARAMETERS, "training", "forward"), by_user=False)
    reads.add_root(module, "self", by_user=False)
    return reads


def _reason_in_call(frame: types.FrameType) -> Uncapturable | None:
    module, name, caller = module_of(frame), frame.f_code.co_name, frame.f_back
    if (module, name) == ("torch._dynamo.eval_frame", "compile_wrapper") or module.startswith(
        "torch._higher_order_ops"
    ):
        return Uncapturable("forward calls a function that Dynamo compiles")
    if module == "torch.random" and not (caller and module_of(caller) == "torch.utils.checkpoint"):
        return NeedsPython(f"forward calls torch.random.{name}")
    if (module in _NOT_FOR_USERS or frame.f_code in _PRINTS_A_TENSOR) and code_of(caller) is Code.USER:
        return NeedsPython(f"forward calls {module}.{frame.f_code.co_qualname}")
    return None


def _may_be_tensor(frame: types.FrameType, chain: Sequence[str]) -> bool:
    """The chain is a variable and some attributes. None of the user's code may run to find out."""
    value = frame.f_locals.get(chain[0], frame.f_globals.get(chain[0], ABSENT)) if chain else ABSENT
    for name in chain[1:]:
        items = vars(value) if type(value).__dictoffset__ else {}
        value = items.get(name, items.get(_torch.MODULES, {}).get(name, ABSENT))
    return value is ABSENT or isinstance(value, torch.Tensor)


class Observer:
    def __init__(self, module: nn.Module, on_reason: Callable[[], None]) -> None:
        self.reads = structure_of(module)
        self.reason: Uncapturable | None = None  # at which the watching stopped
        # These four are of the user's own code.
        self.path = Path()
        self.user_reads: set[str] = set()  # the names of attributes
        self.user_globals: dict[int, dict[str, object]] = {}  # where it calls isinstance or len
        self.catches_errors = False
        self._on_reason = on_reason
        self._steppers: dict[tuple[int, bool], Callable[..., Any]] = {}
        self._taken: set[tuple[Block, bool]] = set()
        self._codes: list[types.CodeType] = []  # kept, since their ids are keys
        self._nested: set[int] = set()  # code that the call itself can make a function of
        self._imports: set[tuple[str, bool]] = set()
        self._is_apart, self._is_collecting, self._is_fine = False, False, steps_by_instruction()

    @contextmanager
    def watching(self, arguments: Sequence[object] = ()) -> Iterator[None]:
        self._attempt(None, self.reads.add_names, (_torch.BUFFERS,), False)
        self._attempt(None, self.reads.add_root, nn.Parameter, "Parameter", False)  # for patches to tensors' methods
        for argument in arguments:
            self._attempt(None, self.reads.add_root, argument, "an argument", False)
        with self._ignoring_collections(), traced_by(None if self.reason else self._on_call):
            yield
            if self.reason is None and sys.gettrace() != self._on_call:
                self.reason = NeedsPython("a debugger or another tracer took over during forward")
        for name, by_user in self._imports:
            if by_user and name not in sys.modules:  # an optional import, which failed
                self.reads.watch_key(sys.modules, name, "sys.modules")

    @contextmanager
    def _ignoring_collections(self) -> Iterator[None]:
        """The garbage collector runs other code's callbacks and finalizers wherever it likes."""
        thread = threading.get_ident()

        def note(own_phase: str, phase: str, info: object) -> None:
            if phase == own_phase and threading.get_ident() == thread:
                self._is_collecting = phase == "start"

        first, last = functools.partial(note, "start"), functools.partial(note, "stop")
        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        try:
            yield
        finally:
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)

    def _attempt(self, frame: types.FrameType | None, step: Callable[..., None], *args: object) -> None:
        """An error here must not reach the model's code."""
        try:
            step(*args)
        except Uncapturable as reason:
            self._stop(frame, reason)
        except Exception as error:
            self._stop(frame, NeedsPython(f"forward's state cannot be read ({error!r})"))

    def _stop(self, frame: types.FrameType | None, reason: Uncapturable) -> None:
        self.reason = type(reason)(f"{reason}, in {place_of(frame)}" if frame else str(reason))
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        self._on_reason()

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        if self._is_apart or self._is_collecting:
            return None
        if reason := _reason_in_call(frame):
            return self._stop(frame.f_back, reason)
        code = code_of(frame)
        if code is Code.APART or (module_of(frame), frame.f_code.co_name) in known.IGNORED_FUNCTIONS:
            self._is_apart, frame.f_trace_lines = True, False
            return self._while_apart
        key = id(frame.f_code), code is Code.USER
        if code is not Code.PLUMBING and key not in self._steppers:
            self._attempt(frame, self._begin, frame.f_code, code is Code.USER)
        return None if code is Code.PLUMBING else self._steppers.get(key)

    def _while_apart(self, frame: types.FrameType, event: str, arg: object) -> Any:
        self._is_apart = event != "return"
        return self._while_apart

    def _begin(self, code: types.CodeType, by_user: bool) -> None:
        self._codes.append(code)
        take = functools.partial(self._on_block, by_user=by_user)
        self._steppers[id(code), by_user] = stepper(code, take, by_user and self._is_fine)
        self._nested.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
        self._take_imports()
        is_known = self.reads.add_running(code, by_user) or id(code) in self._nested
        if by_user and not is_known and set(code.co_freevars) - {"__class__"} and not code.co_filename.startswith("<"):
            raise NeedsPython("forward calls a closure that it reaches in a way that no guard can follow")

    def _on_block(self, frame: types.FrameType, block: Block, by_user: bool) -> None:
        if self.reason is None and (self._imports or (block, by_user) not in self._taken):
            self._attempt(frame, self._take, frame, block, by_user)

    def _take(self, frame: types.FrameType, block: Block, by_user: bool) -> None:
        self._take_imports()
        if (block, by_user) in self._taken:
            return
        self._taken.add((block, by_user))
        self.reads.add_names(block.attributes, by_user)
        self.reads.add_globals(frame, block.globals, by_user)
        for name, dots in block.imports:
            whole = importlib.util.resolve_name("." * dots + name, frame.f_globals.get("__package__"))
            self._imports |= {(whole, by_user), (whole.partition(".")[0], by_user)}
        if by_user and block.is_reflective:
            self.reads.make_reflective()
        if known.code_of(module_of(frame)) is Code.USER:
            self._take_own(frame, block)

    def _take_imports(self) -> None:
        """A module can be read only after the block that imports it."""
        for name, by_user in [each for each in self._imports if each[0] in sys.modules]:
            self._imports.discard((name, by_user))
            self.reads.add_root(sys.modules[name], name, by_user)

    def _take_own(self, frame: types.FrameType, block: Block) -> None:
        self.path.add(frame, block)
        self.catches_errors |= blocks_of(frame.f_code).catches_errors
        if not SIZE_BUILTINS.keys().isdisjoint(block.globals):
            self.user_globals[id(frame.f_globals)] = frame.f_globals
        # A name that is not spelt out may be any string in the block, or come from elsewhere.
        unspelt = {(name,) for name in (*block.attributes, "requires_grad")} if block.is_reflective else set()
        spelt = {chain[-1:] for chain in block.reads}
        for *owner, name in block.reads | (unspelt - spelt):
            if name in known.TENSOR_INTERNALS and _may_be_tensor(frame, owner):
                raise NeedsPython(f"forward reads a tensor's {name}")
            self.user_reads.add(name)

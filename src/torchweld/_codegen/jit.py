"""From a Python function in the kernel language to machine code in this process."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import llvmlite.binding as llvm
import torch

from .. import _system
from .._progress import COMPILING, working
from . import cache, debug
from .compile_queue import CompileQueue
from .function import Function, writing
from .isa import Isa
from .memory import Pointer
from .object_code import Target, assembly, new_machine
from .values import Value

_lock = threading.RLock()
_queue = CompileQueue()
_codes: dict[tuple[Routine, Isa], Code] = {}
_by_name: dict[str, Code] = {}
_system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_system.at_fork(after_in_child=_queue.restart)


class Routine(Hashable, Protocol):
    """A function to generate. Equal routines share their code, so each is a frozen dataclass of what it bakes in."""

    @property
    def signature(self) -> tuple[torch.dtype | type[int], ...]:
        """For each argument, `int`, or the dtype that it points to."""

    @property
    def emit(self) -> Callable[..., None]:
        """Writes the body, given the arguments."""


def _source(routine: Routine, isa: Isa, portable: bool) -> tuple[str, str]:
    """The routine's name, which is a hash of all that decides its code, and its LLVM IR."""
    arguments: list[Any] = [
        Pointer(f"%a{i}", kind) if isinstance(kind, torch.dtype) else Value(f"%a{i}", torch.int64)
        for i, kind in enumerate(routine.signature)
    ]
    with writing(Function(isa, portable)) as function:
        routine.emit(*arguments)
    text = function.text("routine", [str(argument) for argument in arguments])
    target = (llvm.llvm_version_info, _target(isa, portable))
    name = f"{type(routine).__name__}_{hashlib.sha256(f'{target}{text}'.encode()).hexdigest()[:32]}"
    return name, text.replace("@routine(", f"@{name}(", 1)


def _target(isa: Isa, portable: bool) -> Target:
    if portable:
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return isa.triple, isa.cpu, ",".join(f"+{feature}" for feature in sorted(isa.features))


@functools.cache
def _loader() -> llvm.ExecutionEngine:
    for name, address in _system.symbols().items():
        llvm.add_symbol(name, address)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(llvm.get_process_triple(), "", ""))


def _load(name: str, code: bytes, isa: Isa) -> int:
    """The tests' emulator replaces this, and goes by `isa`."""
    loader = _loader()
    if not loader.get_function_address(name):
        loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        loader.finalize_object()
    return loader.get_function_address(name)


class Code:
    """Machine code that may still be compiling. It lasts as long as the process."""

    def __init__(self, name: str, text: str, isa: Isa) -> None:
        self._name, self._isa, cached = name, isa, cache.read(name)
        self._address = _load(name, cached, isa) if cached else 0
        self._job = None if cached else _queue.submit(text, _target(isa, not isa.on_host))

    def address(self) -> int:
        if self._job:
            with _lock, working("Compiling kernels", COMPILING):
                if self._job:
                    cache.write(self._name, code := _queue.result(self._job))
                    self._address, self._job = _load(self._name, code, self._isa), None
        return self._address


def code_of(routine: Routine, isa: Isa) -> Code:
    """Ask for all that is needed before the first address, so that they can be compiled side by side."""
    code = _codes.get((routine, isa))
    if code is None:
        with _lock, working("Compiling kernels", COMPILING):
            name, text = _source(routine, isa, not isa.on_host)
            code = _codes[routine, isa] = _by_name[name] = _by_name.get(name) or Code(name, text, isa)
            debug.show("asm", type(getattr(routine, "kernel", routine)).__name__, lambda: assembly_of(routine, isa))
    return code


def address_of(routine: Routine, isa: Isa) -> int:
    return code_of(routine, isa).address()


def free_threads() -> int:
    """For short work between kernels. After it, OpenMP's threads would spin on the cores that workers are using."""
    return max(_system.thread_count() - _queue.workers, 1)


def assembly_of(routine: Routine, isa: Isa) -> str:
    """The routine in the target's real instructions, whatever the host."""
    with _lock:
        return assembly(_source(routine, isa, portable=False)[1], _target(isa, portable=False))

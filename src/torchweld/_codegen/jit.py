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
from .function import Function, writing
from .isa import Isa
from .memory import Pointer
from .values import Value

_lock = threading.RLock()
_addresses: dict[tuple[Routine, Isa], int] = {}
_system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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


def _target(isa: Isa, portable: bool) -> tuple[str, str, str]:
    if portable:
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return isa.triple, isa.cpu, ",".join(f"+{feature}" for feature in sorted(isa.features))


def _new_machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


_machine = functools.cache(_new_machine)


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorised and unrolled as written.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` misses this method, and leaks 200 kB a kernel.
    llvm.NewPassManager._dispose(passes)
    passes.detach()
    return module


@functools.cache
def _loader() -> llvm.ExecutionEngine:
    for name, address in _system.symbols().items():
        llvm.add_symbol(name, address)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(llvm.get_process_triple(), "", ""))


def address_of(routine: Routine, isa: Isa) -> int:
    """Where the routine's code is. It is built at the first request and lasts as long as the process."""
    address = _addresses.get((routine, isa))
    if address is None:
        with _lock, working("Compiling kernels", COMPILING):
            address = _addresses[routine, isa] = _load(*_source(routine, isa, not isa.on_host), isa)
            debug.show("asm", type(getattr(routine, "kernel", routine)).__name__, lambda: assembly_of(routine, isa))
    return address


def _object_code(text: str, isa: Isa) -> bytes:
    machine = _machine(*_target(isa, not isa.on_host))
    return machine.emit_object(_optimized(text, machine))


def _load(name: str, text: str, isa: Isa) -> int:
    loader = _loader()
    if not loader.get_function_address(name):
        code = cache.read(name)
        if code is None:
            code = _object_code(text, isa)
            cache.write(name, code)
        loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        loader.finalize_object()
    return loader.get_function_address(name)


def assembly_of(routine: Routine, isa: Isa) -> str:
    """The routine in the target's real instructions, whatever the host."""
    with _lock:
        machine = _machine(*_target(isa, portable=False))
        return machine.emit_assembly(_optimized(_source(routine, isa, portable=False)[1], machine))

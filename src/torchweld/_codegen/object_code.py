"""From LLVM IR to an object file. Workers run this file alone, so it imports nothing of torch or torchweld."""

from __future__ import annotations

import functools
import pickle
import sys
from typing import TypeAlias

import llvmlite.binding as llvm

Target: TypeAlias = tuple[str, str, str]  # LLVM's triple, CPU and features


def new_machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


_machine = functools.cache(new_machine)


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


def object_code(text: str, target: Target) -> bytes:
    machine = _machine(*target)
    return machine.emit_object(_optimized(text, machine))


def assembly(text: str, target: Target) -> str:
    machine = _machine(*target)
    return machine.emit_assembly(_optimized(text, machine))


def _serve() -> None:
    """Says which LLVM it has, and then answers each request. The end of its input ends it."""
    answer: object = llvm.llvm_version_info
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        answer = [object_code(text, target) for text, target in pickle.load(sys.stdin.buffer)]


if __name__ == "__main__":
    _serve()

"""Runs a program's native calls as AArch64 code under qemu, threads and all. It knows nothing of any one kernel.

Each call copies the memory that the program may touch into an image, and copies back the bytes that changed.
"""

import ctypes
import dataclasses
import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np

from tests.support.guards import POISON
from torchweld._codegen import jit
from torchweld._codegen.isa import ISAS, Isa
from torchweld._runtime.memory import round_up
from torchweld._runtime.program import Program
from torchweld._runtime.views import extent

# The oldest of qemu's cores that has each row, so that a newer instruction traps.
ARM_ROWS = {"neon_bf16": "max", "neon_dot": "neoverse-n1", "neon": "cortex-a53"}

_BASE = 0x4000000  # above the guest program, and within a branch's reach of its C library
_PAGE = 4096


class _Emulated(Isa):
    on_host = True


class _Image:
    """The guest's memory: a page that describes the call, the code, then copies of the host's regions between gaps."""

    def __init__(self, code, regions):
        self._places, size = [], round_up(_PAGE + len(code), _PAGE)
        for start, stop in _merged(regions):
            at = size + _PAGE + start % _PAGE
            self._places.append((start, stop, at))
            size = round_up(at + stop - start, _PAGE)
        self._bytes = np.full(size + _PAGE, POISON, np.uint8)
        self._bytes[_PAGE : _PAGE + len(code)] = np.frombuffer(code, np.uint8)
        for start, stop, at in self._places:
            self._bytes[at : at + stop - start] = _host_bytes(start, stop)

    def _moved(self, words):
        """Host addresses become the guest's. They are far above any size or stride."""
        moved = np.array(words, np.int64)
        original = moved.copy()
        for start, stop, at in self._places:
            moved[(start <= original) & (original <= stop)] += _BASE + at - start
        return moved

    def relocate(self, start, stop):
        """Marks a region as words, some of which are addresses."""
        at = self._moved([start])[0] - _BASE
        words = self._bytes[at : at + stop - start].view(np.int64)
        words[:] = self._moved(words)

    def call(self, toolchain, cpu, routine, arguments):
        self._bytes.view(np.int64)[: 1 + len(arguments)] = [routine, *self._moved(arguments)]
        after = np.frombuffer(toolchain.call(cpu, self._bytes.tobytes(), _BASE), np.uint8)
        changed = after != self._bytes
        for start, stop, at in self._places:
            place = slice(at, at + stop - start)
            np.copyto(_host_bytes(start, stop), after[place], where=changed[place])
            changed[place] = False
        assert not changed.any(), "a kernel wrote outside its tensors"


def _host_bytes(start, stop):
    return np.ctypeslib.as_array((ctypes.c_uint8 * (stop - start)).from_address(start))


def _merged(regions):
    merged = []
    for start, stop in sorted(region for region in regions if region[0] < region[1]):
        if merged and start <= merged[-1][1]:
            start, earlier_stop = merged.pop()
            stop = max(stop, earlier_stop)
        merged.append((start, stop))
    return merged


def _region_of(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor.shape, tensor.stride()) * tensor.itemsize


@contextmanager
def emulating(toolchain):
    """Gives a function from an Arm row's name to its emulated twin. Other rows run as ever."""
    code, addresses = bytearray(), {}
    load, build, run_launches = jit._load, Program.__init__, Program._run_launches

    def load_in_guest(name, compiled, isa):
        if not isinstance(isa, _Emulated):
            return load(name, compiled, isa)
        if name not in addresses:
            code.extend(bytes(-len(code) % 64))
            address = _BASE + _PAGE + len(code)
            code.extend(toolchain.link(compiled, address))
            addresses[name] = address
        return addresses[name]

    def build_noting_the_core(program, steps, inputs, outputs, exported, isa, *rest):
        build(program, steps, inputs, outputs, exported, isa, *rest)
        program.emulated_core = ARM_ROWS[isa.name] if isinstance(isa, _Emulated) else None

    def run_in_guest(program, stage, tensors, slots, workspace):
        if not getattr(program, "emulated_core", None):
            return run_launches(program, stage, tensors, slots, workspace)
        native = program._run_native

        def call(*arguments):
            arrays = program._table, program._words, np.ctypeslib.as_array(slots)
            tables = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays if array.size]
            touched = [workspace._pages, *(tensors[slot] for slot in stage.binds), *program._constants.values()]
            image = _Image(bytes(code), tables + [_region_of(tensor) for tensor in touched if tensor is not None])
            for table in tables:
                image.relocate(*table)
            routine = ctypes.cast(native.func, ctypes.c_void_p).value
            image.call(toolchain, program.emulated_core, routine, [*native.args, *arguments])

        with mock.patch.object(program, "_run_native", call):
            return run_launches(program, stage, tensors, slots, workspace)

    in_guest = mock.patch.multiple(Program, __init__=build_noting_the_core, _run_launches=run_in_guest)
    with mock.patch.object(jit, "_load", load_in_guest), in_guest:
        yield functools.cache(lambda name: _Emulated(*dataclasses.astuple(ISAS[name])))

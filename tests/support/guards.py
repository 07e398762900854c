"""Memory that shows a kernel's stray reads and writes."""

import ctypes
import mmap
import os
from contextlib import contextmanager
from unittest import mock

import torch

from torchweld._runtime import program
from torchweld._runtime.launch import Launch
from torchweld._runtime.memory import round_up
from torchweld._runtime.views import extent

POISON = 0xFF  # NaN in every floating-point dtype, so reading what was never written shows too
_GAP = 512


def _forbid(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if os.name == "nt":
        return ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_uint32())) != 0  # PAGE_NOACCESS
    return ctypes.CDLL(None).mprotect(*page, 0) == 0


def _guarded_bytes(nbytes):
    """Poisoned bytes that end at an unreadable page, and the poisoned margin before them."""
    room = round_up(nbytes + _GAP, mmap.PAGESIZE)
    block = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    assert _forbid(block.data_ptr() + room)
    block[:room] = POISON
    return block[room - nbytes : room], block[: room - nbytes]


def guarded_copy(tensor):
    """The tensor with its strides, poison in its gaps, and an unreadable page right after its last element."""
    count = extent(tensor.shape, tensor.stride())
    flat = _guarded_bytes(count * tensor.itemsize)[0].view(tensor.dtype)
    places = torch.arange(count).as_strided(tensor.shape, tensor.stride())
    flat[places] = tensor.detach()
    return flat.as_strided(tensor.shape, tensor.stride())


class Sentinels:
    """Puts poison around each arena buffer, each thread's scratch and each result."""

    def __init__(self):
        self._margins, self._buffers, self._scratch_bytes, self._workspace = [], [], 0, None

    def _guarded_result(self, shape, strides, dtype):
        memory, margin = _guarded_bytes(extent(shape, strides) * dtype.itemsize)
        self._margins.append(margin)
        return memory.view(dtype).as_strided(shape, strides)

    def _spread_out(self, lifetimes):
        offsets, total = {}, _GAP
        for buffer in lifetimes:
            offsets[buffer] = total
            self._buffers.append((total, buffer.nbytes))
            total += round_up(buffer.nbytes, _GAP) + _GAP
        return offsets, total

    def _poisoned_workspace(self, nbytes):
        self._workspace = program._Workspace(nbytes)
        self._workspace._pages.fill_(POISON)
        return self._workspace

    @contextmanager
    def planning(self):
        build = program.Program.__init__

        def noting_scratch(built, steps, *rest):
            self._scratch_bytes = max((step.scratch_bytes for step in steps if isinstance(step, Launch)), default=0)
            build(built, steps, *rest)

        spread = mock.patch.object(program, "plan_arena", self._spread_out)
        with spread, mock.patch.object(program.Program, "__init__", noting_scratch):
            yield

    @contextmanager
    def running(self, built):
        patches = {"_take_workspace": self._poisoned_workspace, "empty_strided_cpu": self._guarded_result}
        with mock.patch.multiple(program, _idle_workspaces=[], **patches):
            yield
        memory = self._workspace._pages
        scratch = memory[built._scratch_at : built._arena_at].view(-1, built._scratch_bytes)
        assert (scratch[:, self._scratch_bytes :] == POISON).all(), "a kernel wrote past its scratch"
        arena = memory[built._arena_at :]
        for start, nbytes in self._buffers:
            arena[start : start + nbytes] = POISON
        assert (arena == POISON).all(), "a kernel wrote outside a buffer of the arena"
        assert all((margin == POISON).all() for margin in self._margins), "a kernel wrote before a result"

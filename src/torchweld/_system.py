"""What differs between operating systems. Only the watching of pages, which is Linux's alone, stands apart."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from . import _torch

X86_TRIPLE, ARM_TRIPLE = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The C functions that generated code calls.
PARALLEL, THREAD_NUMBER, READ_CLOCK, YIELD = "GOMP_parallel", "omp_get_thread_num", "clock_gettime", "sched_yield"
CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)

_SC_LEVEL2_CACHE_SIZE = 191  # glibc's number; Python has no name for it
_SMALL_L2 = 256 << 10
_CHUNK = 16 << 20
# Windows has no call that takes an offset. Nor does it fork, so a lock is enough to share a file's position.
_position_lock = threading.Lock()


def runs_kernels() -> bool:
    """Generated code calls Linux's C library and GNU OpenMP."""
    return sys.platform == "linux"


@functools.cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def openmp_library() -> ctypes.CDLL:
    """Its names resolve to the OpenMP runtime that torch loaded."""
    return ctypes.CDLL(_torch.LIBRARY_PATH)


def is_arm() -> bool:
    return platform.machine() == "aarch64"


def auxiliary_value(entry: int) -> int:
    """Of the vector in which Linux describes the CPU to a process."""
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", c_library()))(entry)


def cpu_name() -> str | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None


@functools.cache
def l2_bytes() -> int:
    try:
        return max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), _SMALL_L2)
    except OSError:
        return _SMALL_L2


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which a system that cannot fork lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def user_id() -> int | None:
    return os.geteuid() if hasattr(os, "geteuid") else None


def map_zeros(nbytes: int) -> mmap.mmap:
    return _in_huge_pages(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def map_file(descriptor: int) -> mmap.mmap:
    """Processes share its pages until one writes to them."""
    return _in_huge_pages(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def _in_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(OSError):  # the system may not grant them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def trim_heap() -> None:
    """glibc keeps freed memory that lies between blocks in use, until it is asked to return it."""
    if trim := getattr(c_library(), "malloc_trim", None):
        trim(0)


def open_to_read(path: str | os.PathLike[str]) -> int:
    """A pipe does not wait for a writer, and Windows does not translate line ends."""
    return os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    with _position_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    """Gives the number of bytes read, which may be fewer than fit, and is zero at the file's end."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [target[:_CHUNK]], offset)  # macOS refuses 2 GiB at once
    content = read_at(descriptor, min(len(target), _CHUNK), offset)
    target[: len(content)] = content
    return len(content)


def write_at(descriptor: int, content: bytes, offset: int) -> None:
    """For a file that no other thread or process has open."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    os.write(descriptor, content)

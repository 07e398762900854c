"""What differs between operating systems. Only the watching of pages, which is Linux's alone, stands apart."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from . import _torch

IS_WINDOWS = os.name == "nt"
# For `Popen`. The flag is CREATE_NEW_PROCESS_GROUP, a name that `subprocess` has on Windows alone.
OWN_PROCESS_GROUP: dict[str, Any] = {"creationflags": 0x200} if IS_WINDOWS else {"process_group": 0}
# With Windows' triple, LLVM follows its calling convention and probes the stack.
X86_TRIPLE = "x86_64-pc-windows-msvc" if IS_WINDOWS else "x86_64-unknown-linux-gnu"
ARM_TRIPLE = "aarch64-unknown-linux-gnu"
# The C functions that generated code calls. torch's OpenMP has GNU's entry points only on Linux.
PARALLEL, THREAD_NUMBER = "torch_parallel_for" if IS_WINDOWS else "GOMP_parallel", "omp_get_thread_num"
READ_CLOCK, YIELD = ("QueryPerformanceCounter", "SwitchToThread") if IS_WINDOWS else ("clock_gettime", "sched_yield")
CLOCK = getattr(time, "CLOCK_MONOTONIC", 0)

_SC_LEVEL2_CACHE_SIZE = 191  # glibc's number; Python has no name for it
_SMALL_L2 = 256 << 10
_CHUNK = 16 << 20
_GENERIC_READ, _SHARE_READ_AND_DELETE, _OPEN_EXISTING = 0x80000000, 1 | 4, 3
# Windows has no call that takes an offset. Nor does it fork, so a lock is enough to share a file's position.
_position_lock = threading.Lock()


def runs_kernels() -> bool:
    return sys.platform == "linux" or (IS_WINDOWS and platform.machine() == "AMD64")


@functools.cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if IS_WINDOWS else None)


@functools.cache
def _kernel32() -> Any:
    return ctypes.WinDLL("kernel32", use_last_error=True)  # type: ignore[attr-defined]


@functools.cache
def openmp_library() -> ctypes.CDLL:
    """The OpenMP runtime that torch uses, which may be one that was preloaded in place of its own."""
    if IS_WINDOWS:
        return ctypes.CDLL("libiomp5md")
    return c_library() if hasattr(c_library(), PARALLEL) else ctypes.CDLL(_torch.LIBRARY_PATH)


def symbols() -> dict[str, int]:
    """The addresses of the functions that LLVM's loader could miss, or might find in another library."""
    found = {name: getattr(openmp_library(), name) for name in (() if IS_WINDOWS else (PARALLEL, THREAD_NUMBER))}
    if IS_WINDOWS:
        found = {name: getattr(_kernel32(), name) for name in (READ_CLOCK, YIELD)}
        found |= {PARALLEL: ctypes.CDLL("torch_cpu")[PARALLEL], "__chkstk": ctypes.CDLL("ntdll")["__chkstk"]}
        found["hypotf"] = c_library()["_hypotf"]
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in found.items()}


def ticks_a_second() -> int:
    """Of Windows' clock."""
    _kernel32().QueryPerformanceFrequency(ctypes.byref(ticks := ctypes.c_int64()))
    return ticks.value


def is_on(variable: str) -> bool:
    """Of an environment variable that turns something off."""
    return os.environ.get(variable, "").strip().lower() not in ("0", "false", "off", "no")


def thread_count() -> int:
    """As many as torch is set to use, unless the process has fewer cores. More would only wait for each other."""
    return min(torch.get_num_threads(), usable_cores())


@contextlib.contextmanager
def within_cores() -> Iterator[None]:
    """Holds torch's own operators to `thread_count` too, on this thread. OpenMP remakes its threads at each change."""
    asked = torch.get_num_threads()
    if not runs_kernels() or asked == (count := thread_count()):
        yield
        return
    openmp_library().omp_set_num_threads(count)
    try:
        yield
    finally:
        openmp_library().omp_set_num_threads(asked)


def usable_cores() -> int:
    """OpenMP knows the affinity mask, also where it has bound the calling thread to one core."""
    return min(openmp_library().omp_get_num_procs(), _quota()) if runs_kernels() else os.cpu_count() or 1


@functools.cache
def _quota() -> int:
    return min(quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")), default=sys.maxsize)


def quotas(membership: Path, root: Path) -> Iterator[int]:
    """In cores, rounded up: of the process's cgroup and each above it. A container sees its own as the root."""
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text(errors="surrogateescape").splitlines() if not IS_WINDOWS else ():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
            group = Path(name.lstrip("/"))
            for folder in (root / ("cpu" if controllers else "") / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError):
                    quota, period = " ".join((folder / file).read_text() for file in files).split()
                    yield from [math.ceil(int(quota) / int(period))] if quota not in ("max", "-1") else []


def is_arm() -> bool:
    return platform.machine() == "aarch64"


def auxiliary_value(entry: int) -> int:
    """Of the vector in which Linux describes the CPU to a process."""
    return ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", c_library()))(entry)


def cpu_name() -> str | None:
    if IS_WINDOWS:
        return torch.cpu.get_capabilities().get("cpu_name")
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return None


@functools.cache
def l2_bytes() -> int:
    if IS_WINDOWS:
        return max(torch.cpu.get_capabilities().get("l2_cache_size", 0), _SMALL_L2)
    try:
        return max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), _SMALL_L2)
    except OSError:
        return _SMALL_L2


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which a system that cannot fork lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def survive_broken_pipes() -> None:
    """On this thread a write to one then raises, even if the program has SIGPIPE end the process."""
    if not IS_WINDOWS:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


def is_own(status: os.stat_result) -> bool:
    """Whether the file is this user's. On Windows that follows from its folder."""
    return IS_WINDOWS or (hasattr(os, "geteuid") and status.st_uid == os.geteuid())


def make_private(folder: Path) -> None:
    """Makes the folder if need be. Raises PermissionError if others might write to it."""
    if IS_WINDOWS and not folder.resolve().is_relative_to(Path.home().resolve()):
        raise PermissionError(f"{folder} is outside the user's profile, so others may be able to write to it")
    if not IS_WINDOWS and not hasattr(os, "geteuid"):
        raise PermissionError(f"this system does not say who can write to {folder}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not IS_WINDOWS and (not is_own(status := folder.stat()) or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")


def map_zeros(nbytes: int) -> mmap.mmap:
    if IS_WINDOWS:
        return mmap.mmap(-1, nbytes)
    return _in_huge_pages(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def map_file(descriptor: int) -> mmap.mmap:
    """Processes share its pages until one writes to them."""
    return _in_huge_pages(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))


def _in_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the system may not grant them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def trim_heap() -> None:
    """glibc keeps freed memory that lies between blocks in use, until it is asked to return it."""
    if trim := getattr(c_library(), "malloc_trim", None):
        trim(0)


def open_to_read(path: str | os.PathLike[str]) -> int:
    """The file may be replaced or deleted while it is open. A pipe does not wait for a writer."""
    if not IS_WINDOWS:
        return os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    import msvcrt

    create = _kernel32().CreateFileW
    create.restype = ctypes.c_ssize_t
    handle = create(
        os.fspath(path), ctypes.c_uint32(_GENERIC_READ), _SHARE_READ_AND_DELETE, None, _OPEN_EXISTING, 0, None
    )
    if handle == -1:
        raise _windows_error(path)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)  # type: ignore[attr-defined]


def _windows_error(path: str | os.PathLike[str]) -> OSError:
    error = ctypes.WinError(ctypes.get_last_error())  # type: ignore[attr-defined]
    error.filename = os.fspath(path)
    return error


def replace_file(draft: Path, target: Path) -> None:
    """Windows renames nothing over an open file, but has a call that first moves that aside."""
    try:
        draft.replace(target)
    except PermissionError:
        if not IS_WINDOWS:
            raise
        if not _kernel32().ReplaceFileW(str(target), str(draft), None, 0, None, None):
            raise _windows_error(target) from None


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

"""Asks Linux which pages of the process's own memory have been written.

The interfaces are those of the kernel's documentation, in admin-guide/mm/pagemap and admin-guide/mm/userfaultfd.
"""

from __future__ import annotations

import bisect
import ctypes
import functools
import mmap
import os
import platform
import sys
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._system import c_library

if sys.platform == "linux":
    import resource

PAGE = mmap.PAGESIZE

# Bits of a page's entry in pagemap.
_PRESENT, _SWAPPED, _FROM_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_IOCTL_SCAN, _IS_WRITTEN = 0xC0606610, 2  # PAGEMAP_SCAN, which came in the same release as asynchronous protection

_MADV_PAGEOUT = 21

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1 << 13, 1 << 15
_IOCTL_API, _IOCTL_REGISTER, _IOCTL_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1


class Mapping(NamedTuple):
    start: int
    stop: int
    is_shared: bool  # so another process may write to it
    path: str  # of the file behind it, or ""
    inode: int
    is_code: bool


class Mappings:
    """The process's address space, which is read when it is first asked for."""

    @functools.cached_property
    def _all(self) -> list[Mapping]:
        found = []
        with open("/proc/self/maps", errors="surrogateescape") as lines:
            for line in lines:
                addresses, permissions, _, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
                start, stop = (int(address, 16) for address in addresses.split("-"))
                file = path[0] if inode != "0" else ""
                found.append(Mapping(start, stop, permissions[3] == "s", file, int(inode), permissions[:3] == "r-x"))
        return found

    def code_of(self, library: str) -> list[Mapping]:
        return [each for each in self._all if each.is_code and os.path.basename(each.path) == library]

    def at(self, address: int) -> Mapping:
        return self._all[bisect.bisect_right(self._all, address, key=lambda mapping: mapping.start) - 1]


def fault_count() -> tuple[int, int, int]:
    """A write to a protected page, or to a clean page of a file, must fault. So while this stays, there was none."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt, usage.ru_majflt


def _ioctl(descriptor: int, request: int, *words: int) -> bool:
    return c_library().ioctl(descriptor, ctypes.c_ulong(request), (ctypes.c_uint64 * len(words))(*words)) == 0


@functools.cache
def _userfaultfd(process: int) -> int | None:
    """One for each process, since a forked child's pages are not its parent's.

    It needs Linux 6.7, and many containers forbid it.
    """
    descriptor = c_library().syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
    if descriptor < 0:
        return None
    if _ioctl(descriptor, _IOCTL_API, _API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0):
        return descriptor
    os.close(descriptor)
    return None


def protect(pages: range) -> bool:
    """Sets a bit on each page, which the kernel clears at the next write. The writer notices nothing."""
    descriptor, span = _userfaultfd(os.getpid()), (pages.start * PAGE, len(pages) * PAGE)
    return (
        descriptor is not None
        and _ioctl(descriptor, _IOCTL_REGISTER, *span, _REGISTER_MODE_WP, 0)
        and _ioctl(descriptor, _IOCTL_WRITEPROTECT, *span, _WRITEPROTECT_MODE_WP)
    )


def page_out(pages: range) -> None:
    """Asks the kernel to reclaim the pages. No contents change, so it is safe on any memory."""
    c_library().madvise(ctypes.c_void_p(pages.start * PAGE), ctypes.c_size_t(len(pages) * PAGE), _MADV_PAGEOUT)


def unmap_code(library: str) -> None:
    """Its pages stay in the system's file cache, and come back when they are next run."""
    for code in Mappings().code_of(library) if shows_writes() else ():
        if not is_written(Watched(covering(code.start, code.stop), is_protected=False)):  # as by a debugger
            c_library().madvise(
                ctypes.c_void_p(code.start), ctypes.c_size_t(code.stop - code.start), mmap.MADV_DONTNEED
            )


class Watched(NamedTuple):
    pages: range
    is_protected: bool  # or else they map a file privately, where a write turns a page into the process's own


def covering(start: int, stop: int) -> range:
    """The pages on which these addresses lie."""
    return range(start // PAGE, -(-stop // PAGE))


def merged(ranges: Iterable[Watched]) -> list[Watched]:
    """The same pages in as few ranges as can be, since each range costs a system call."""
    found: list[Watched] = []
    for pages, is_protected in sorted(ranges, key=lambda each: (each.is_protected, each.pages.start)):
        if found and found[-1].is_protected == is_protected and pages.start <= found[-1].pages.stop:
            last = found.pop().pages
            pages = range(last.start, max(last.stop, pages.stop))
        found.append(Watched(pages, is_protected))
    return found


@functools.cache
def _pagemap(process: int) -> int:
    return os.open("/proc/self/pagemap", os.O_RDONLY)


def is_written(watched: Watched) -> bool:
    """Whether any of the pages is. A scan that fails says yes."""
    pagemap, pages = _pagemap(os.getpid()), watched.pages
    if watched.is_protected:
        region = (ctypes.c_uint64 * 3)()
        span, output = (pages.start * PAGE, pages.stop * PAGE), (ctypes.addressof(region), 1)
        return not _ioctl(pagemap, _IOCTL_SCAN, 96, 0, *span, 0, *output, 1, 0, _IS_WRITTEN, 0, _IS_WRITTEN)
    entries = np.frombuffer(os.pread(pagemap, 8 * len(pages), 8 * pages.start), np.uint64)
    return bool(((entries & (_PRESENT | _SWAPPED) != 0) & (entries & _FROM_FILE == 0)).any())


@functools.cache
def shows_writes() -> bool:
    """Tried on a page of our own, since some sandboxes have no pagemap or count no faults."""
    if sys.platform != "linux":
        return False
    try:
        with open(sys.executable, "rb") as file:
            page = np.frombuffer(mmap.mmap(file.fileno(), PAGE, access=mmap.ACCESS_COPY), np.uint8)
        number = page.ctypes.data // PAGE
        watched = Watched(range(number, number + 1), is_protected=False)
        was_clean, faults = page.any() and not is_written(watched), fault_count()
        page[0] = 0
        return bool(was_clean and fault_count() != faults and is_written(watched))
    except (OSError, IndexError, ValueError):
        return False

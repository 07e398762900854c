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
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

if sys.platform == "linux":
    import resource

PAGE = mmap.PAGESIZE

# Bits of a page's entry in pagemap.
_PRESENT, _SWAPPED, _FROM_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
_IOCTL_SCAN, _IS_WRITTEN = 0xC0606610, 2  # PAGEMAP_SCAN, which came in the same release as asynchronous protection
_SPARE_REGIONS = 256

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API_VERSION, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1 << 13, 1 << 15
_IOCTL_API, _IOCTL_REGISTER, _IOCTL_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1

_LARGEST_GAP = 512  # pages between two ranges that one read of pagemap still covers


class Mapping(NamedTuple):
    start: int
    stop: int
    is_shared: bool  # so another process may write to it
    path: str  # of the file behind it, or ""


class Mappings:
    """The process's address space, which is read when it is first asked for."""

    @functools.cached_property
    def _all(self) -> list[Mapping]:
        found = []
        with open("/proc/self/maps", errors="surrogateescape") as lines:
            for line in lines:
                addresses, permissions, _, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
                start, stop = (int(address, 16) for address in addresses.split("-"))
                found.append(Mapping(start, stop, permissions[3] == "s", path[0] if inode != "0" else ""))
        return found

    def at(self, address: int) -> Mapping:
        return self._all[bisect.bisect_right(self._all, address, key=lambda mapping: mapping.start) - 1]


def fault_count() -> tuple[int, int, int]:
    """A write to a protected page, or to a clean page of a file, must fault. So while this stays, there was none."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt, usage.ru_majflt


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _ioctl(descriptor: int, request: int, *words: int) -> bool:
    return _libc().ioctl(descriptor, ctypes.c_ulong(request), (ctypes.c_uint64 * len(words))(*words)) == 0


@functools.cache
def _userfaultfd(process: int) -> int | None:
    """One for each process, since a forked child's pages are not its parent's.

    It needs Linux 6.7, and many containers forbid it.
    """
    descriptor = _libc().syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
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


class Watched(NamedTuple):
    pages: range
    is_protected: bool  # or else they map a file privately, where a write turns a page into the process's own


class Scanner:
    """Finds the ranges of pages that have been written, with one read for ranges that lie close together."""

    def __init__(self, ranges: Sequence[Watched]) -> None:
        self._ranges = ranges
        self._groups: list[list[int]] = []
        stop = 0
        for index in sorted(range(len(ranges)), key=lambda index: ranges[index].pages.start):
            pages, is_protected = ranges[index]
            is_near = self._groups and pages.start - stop <= _LARGEST_GAP
            if is_near and is_protected == ranges[self._groups[-1][0]].is_protected and pages.start >= stop:
                self._groups[-1].append(index)
            else:
                self._groups.append([index])
            stop = pages.stop
        self._bounds = [
            np.array([edge for index in group for edge in (ranges[index].pages.start, ranges[index].pages.stop)])
            for group in self._groups
        ]

    def written(self) -> list[int]:
        """The indices of the ranges that have a written page."""
        found: list[int] = []
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for group, bounds in zip(self._groups, self._bounds):
                scan = _unprotected if self._ranges[group[0]].is_protected else _copied_from_file
                found += [group[at] for at in np.flatnonzero(scan(pagemap.fileno(), bounds))]
        return found


def _unprotected(pagemap: int, bounds: np.ndarray) -> np.ndarray:
    """For each pair of bounds, whether a page between them has lost its protection. A failed scan clears none."""
    start, stop, pairs = int(bounds[0]) * PAGE, int(bounds[-1]) * PAGE, len(bounds) // 2
    is_written = np.zeros(pairs, bool)
    regions = np.empty((pairs + _SPARE_REGIONS, 3), np.int64)  # the gaps between the ranges are found too
    while start < stop:
        words = 96, 0, start, stop, 0, regions.ctypes.data, len(regions), 0, 0, _IS_WRITTEN, 0, _IS_WRITTEN
        scan = (ctypes.c_uint64 * len(words))(*words)
        count = _libc().ioctl(pagemap, ctypes.c_ulong(_IOCTL_SCAN), scan)
        if count < 0:
            return np.ones(pairs, bool)
        begun = np.searchsorted(regions[:count, 0], bounds[1::2] * PAGE)
        ended = np.searchsorted(regions[:count, 1], bounds[::2] * PAGE, side="right")
        is_written |= begun > ended
        start = scan[4]  # where the walk ended
    return is_written


def _copied_from_file(pagemap: int, bounds: np.ndarray) -> np.ndarray:
    """For each pair of bounds, whether a page between them has become the process's own."""
    first, count = int(bounds[0]), int(bounds[-1] - bounds[0])
    entries = np.frombuffer(os.pread(pagemap, 8 * count, 8 * first), np.uint64)
    is_own = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _FROM_FILE == 0)
    return np.logical_or.reduceat(is_own, bounds[:-1] - first)[::2]


@functools.cache
def shows_writes() -> bool:
    """Tried on a page of our own, since some sandboxes have no pagemap or count no faults."""
    try:
        with open(sys.executable, "rb") as file:
            page = np.frombuffer(mmap.mmap(file.fileno(), PAGE, access=mmap.ACCESS_COPY), np.uint8)
        number = page.ctypes.data // PAGE
        scanner = Scanner([Watched(range(number, number + 1), is_protected=False)])
        was_clean, faults = page.any() and not scanner.written(), fault_count()
        page[0] = 0
        return bool(was_clean and fault_count() != faults and scanner.written())
    except (OSError, IndexError, ValueError):
        return False

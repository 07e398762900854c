"""Where the arena and the packed weights live, and how buffers share the arena."""

from __future__ import annotations

import bisect
import contextlib
import math
import mmap
import operator
import threading
from collections.abc import Mapping, Sequence

import torch

from .views import Buffer

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_WEIGHT_CHUNK = 32 << 20


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def address_of_storage(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, it leaves a copy-on-write mark in place."""
    return tensor.const_data_ptr() - tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


def map_pages(nbytes: int) -> torch.Tensor:
    """Zeroed bytes, in huge pages if the system grants them."""
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        block = torch.frombuffer(pages, dtype=torch.uint8)
        return block[-block.data_ptr() % _HUGE_PAGE :][:nbytes]


class WeightPages:
    """Hands out zeroed tensors one after another, so that small weights share huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._lock = threading.Lock()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        with self._lock:
            if nbytes > len(self._free):
                self._free = map_pages(max(nbytes, _WEIGHT_CHUNK))
            taken, self._free = self._free[:nbytes], self._free[round_up(nbytes, CACHE_LINE) :]
        return taken.view(dtype).view(tuple(shape))


def plan_arena(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size, from the first and last step that touches each.

    A buffer takes the lowest gap that fits, so the same few addresses come round and stay in the cache.
    """
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last step, by start
    total = 0
    for buffer, (first, last) in sorted(lifetimes.items(), key=operator.itemgetter(1)):
        live = [entry for entry in live if entry[2] >= first]
        # The spare line lets a kernel read a whole lane at the end of a buffer of narrow numbers.
        size, start = round_up(buffer.nbytes, CACHE_LINE) + CACHE_LINE, 0
        for other_start, other_end, _ in live:
            if start + size <= other_start:
                break
            start = other_end
        offsets[buffer] = start
        bisect.insort(live, (start, start + size, last))
        total = max(total, start + size)
    return offsets, total

"""Where the arena lives, and how buffers share it."""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from .._system import map_zeros
from .symbolic import Symbolic, example_of, sym_max
from .views import Buffer

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def address_of_storage(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, it leaves a copy-on-write mark in place."""
    return tensor.const_data_ptr() - tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


def map_pages(nbytes: int) -> torch.Tensor:
    """Zeroed bytes, in huge pages if the system grants them."""
    pages = map_zeros(nbytes + _HUGE_PAGE)
    with torch.inference_mode(False):
        block = torch.frombuffer(pages, dtype=torch.uint8)
        return block[-block.data_ptr() % _HUGE_PAGE :][:nbytes]


class _Place(NamedTuple):
    start: int
    end: int
    last_step: int
    buffer: Buffer


def plan_arena(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size, from the first and last step that touches each.

    A buffer takes the lowest gap that fits, so the same few addresses come round and stay in the cache.
    """
    # The spare line lets a kernel read a whole lane at the end of a buffer of narrow numbers.
    sizes = {buffer: round_up(buffer.nbytes, CACHE_LINE) + CACHE_LINE for buffer in lifetimes}
    is_symbolic = Symbolic in map(type, sizes.values())
    offsets: dict[Buffer, int] = {}
    below: dict[Buffer, list[Buffer]] = defaultdict(list)
    live: list[_Place] = []  # by start
    for buffer, (first, last) in sorted(lifetimes.items(), key=operator.itemgetter(1)):
        live = [place for place in live if place.last_step >= first]
        size, start = example_of(sizes[buffer]), 0
        for other in live:
            if start + size <= other.start:
                break
            start = other.end
        offsets[buffer] = start
        for other in live if is_symbolic else ():
            lower, upper = (other.buffer, buffer) if other.start < start else (buffer, other.buffer)
            below[upper].append(lower)
        bisect.insort(live, _Place(start, start + size, last, buffer))
    # Buffers that are live together keep their order for all sizes, and each rests on those below it.
    for buffer in sorted(offsets, key=offsets.__getitem__) if is_symbolic else ():
        offsets[buffer] = sym_max(0, *(offsets[other] + sizes[other] for other in below[buffer]))
    return offsets, sym_max(0, *(offsets[buffer] + size for buffer, size in sizes.items()))

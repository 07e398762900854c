"""Tells in one native pass whether any of many small pieces of memory has changed."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._codegen.control import call_c, loop, repeat_while
from .._codegen.isa import ISAS
from .._codegen.jit import address_of
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, smaller

_AHEAD = 128  # words. They have all left the cache, and the core's own look-ahead is shorter.


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


@dataclass(frozen=True)
class _CountUnchanged:
    """Stops at the first change, so a word may lie in an object that an earlier word points to."""

    signature = (torch.int64, int, torch.int64)

    def emit(self, pairs: Pointer, count: Value, unchanged: Pointer) -> None:
        at = Variable(0)

        def is_unchanged() -> Value:
            # The last pair is a spare that is always safe to read.
            return (at.value < count) & Pointer.at(pairs[2 * at.value], torch.int64)[0].eq(pairs[2 * at.value + 1])

        with repeat_while(is_unchanged):
            Pointer.at(pairs[2 * smaller(at.value + _AHEAD, count)], torch.int64).prefetch(1)
            (pairs + 2 * (at.value + 2 * _AHEAD)).prefetch(1)
            at.value += 1
        unchanged[0] = at.value


@functools.cache
def _routine(routine: _CountUnchanged | _CountEqual) -> Callable[..., None]:
    # It keeps the GIL, so that no object is freed while its words are read.
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)(address_of(routine, ISAS["avx2"]))


class _Pass:
    """A routine that counts the unchanged rows of one table."""

    def __init__(self, routine: _CountUnchanged | _CountEqual, table: np.ndarray, count: int) -> None:
        # Threads share this word. One that reads another's count reads a later one, which is as good.
        self._table, self._count, self._unchanged = table, count, ctypes.c_int64()
        arguments = table.ctypes.data, count, ctypes.addressof(self._unchanged)
        self._check = functools.partial(_routine(routine), *map(ctypes.c_int64, arguments))

    def is_intact(self) -> bool:
        self._check()
        return self._unchanged.value == self._count


class Tripwire(_Pass):
    def __init__(self, addresses: Sequence[int]) -> None:
        table = np.array([*((address, word_at(address)) for address in addresses), (0, 0)], np.int64)
        table[-1, 0] = table.ctypes.data
        super().__init__(_CountUnchanged(), table, len(addresses))

    def changed(self, count: int) -> list[int]:
        """Which of the first words have changed. They must all be safe to read."""
        return [at for at, (address, word) in enumerate(self._table[:count].tolist()) if word_at(address) != word]


@dataclass(frozen=True)
class _CountEqual:
    signature = (torch.int64, int, torch.int64)

    def emit(self, rows: Pointer, count: Value, equal: Pointer) -> None:
        equal_rows = Variable(0)
        with loop(0, count) as row:
            difference = call_c("memcmp", rows[3 * row], rows[3 * row + 1], rows[3 * row + 2])
            equal_rows.value += difference.to(torch.int32).eq(0).to(torch.int64)
        equal[0] = equal_rows.value


class Copies(_Pass):
    """Tells in one native pass whether many short runs of memory still equal their copies."""

    def __init__(self, runs: Sequence[tuple[int, bytes]]) -> None:
        """Each run is an address, and the bytes that were there."""
        self._copy = np.frombuffer(b"".join(content for _, content in runs), np.uint8)
        starts = itertools.accumulate((len(content) for _, content in runs), initial=self._copy.ctypes.data)
        table = np.array([(at, start, len(content)) for (at, content), start in zip(runs, starts)], np.int64)
        super().__init__(_CountEqual(), table, len(runs))

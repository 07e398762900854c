"""Tells in one native pass whether any of many words of memory has changed."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._codegen.control import repeat_while
from .._codegen.isa import ISAS
from .._codegen.jit import address_of
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value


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
            at.value += 1
        unchanged[0] = at.value


@functools.cache
def _counter() -> Callable[..., None]:
    # It keeps the GIL, so that no object is freed while its words are read.
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)(address_of(_CountUnchanged(), ISAS["avx2"]))


class Tripwire:
    def __init__(self, addresses: Sequence[int]) -> None:
        self._table = np.array([*((address, word_at(address)) for address in addresses), (0, 0)], np.int64)
        self._table[-1, 0] = self._table.ctypes.data
        # Threads share this word. One that reads another's count reads a later one, which is as good.
        self._count, self._unchanged = len(addresses), ctypes.c_int64()
        arguments = self._table.ctypes.data, self._count, ctypes.addressof(self._unchanged)
        self._check = functools.partial(_counter(), *map(ctypes.c_int64, arguments))

    def is_intact(self) -> bool:
        self._check()
        return self._unchanged.value == self._count

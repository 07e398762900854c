"""Where packed weights live. Small ones share huge pages, and a new one takes the room of those that are gone."""

from __future__ import annotations

import bisect
import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from .memory import CACHE_LINE, map_pages, round_up

_CHUNK_BYTES = 32 << 20


class _Chunk:
    """It lives as long as a tensor in it does."""

    def __init__(self, nbytes: int) -> None:
        self.bytes = map_pages(nbytes).numpy()
        self.used = 0  # the rest has never been touched
        self.returned: deque[tuple[int, int]] = deque()  # by finalizers, which may run at any moment
        self._gaps: list[tuple[int, int]] = []  # start and stop, by start

    def take(self, nbytes: int) -> int | None:
        """The start of that many zeroed bytes."""
        while self.returned:
            self._add_gap(*self.returned.pop())
        for at, (start, stop) in enumerate(self._gaps):
            if start + nbytes <= stop:
                self._gaps[at : at + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
                self.bytes[start : start + nbytes] = 0
                return start
        if self.used + nbytes > len(self.bytes):
            return None
        self.used += nbytes
        return self.used - nbytes

    def _add_gap(self, start: int, stop: int) -> None:
        at = bisect.bisect(self._gaps, (start, stop))
        if at < len(self._gaps) and self._gaps[at][0] == stop:
            stop = self._gaps.pop(at)[1]
        if at and self._gaps[at - 1][1] == start:
            at -= 1
            start = self._gaps.pop(at)[0]
        self._gaps.insert(at, (start, stop))

    def give_back(self, start: int, stop: int) -> None:
        self.returned.append((start, stop))


class WeightPages:
    def __init__(self) -> None:
        self._chunks: list[weakref.ref[_Chunk]] = []
        self._lock = threading.Lock()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        room = round_up(max(nbytes, 1), CACHE_LINE)
        with self._lock:
            chunk, start = self._take(room)
        block = chunk.bytes[start : start + room]
        weakref.finalize(block, chunk.give_back, start, start + room).atexit = False
        with torch.inference_mode(False):
            return torch.from_numpy(block)[:nbytes].view(dtype).view(tuple(shape))

    def _take(self, nbytes: int) -> tuple[_Chunk, int]:
        chunks = [chunk for reference in self._chunks if (chunk := reference())]
        for chunk in chunks:
            if (start := chunk.take(nbytes)) is not None:
                return chunk, start
        chunk = _Chunk(max(nbytes, _CHUNK_BYTES))
        self._chunks = list(map(weakref.ref, (*chunks, chunk)))
        chunk.used = nbytes
        return chunk, 0

"""The memory in which a cache's keys and values grow."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _torch
from ..._runtime.memory import round_up

_STEP = 256  # positions


def _block_for(like: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeroed, since a pickled cache holds all of it. It grows by a share, so the copying stays linear."""
    count, batch, heads, length, features = like
    capacity = round_up(length + max(length // 4, 1), _STEP)
    with torch.inference_mode(False):
        return torch.zeros(count, batch, heads, capacity, features, dtype=dtype, device="cpu")


class Room:
    """Tensors of one shape, (batch, head, position, feature), in one block with space for more positions.

    In eager each step makes new tensors. So the block is written only while nothing else has a view of it.
    """

    def __init__(self, tensors: Sequence[Tensor], earlier: Room | None) -> None:
        """Takes over the block of an earlier room if it can, since beam search replaces the tensors at each step."""
        batch, heads, length, features = tensors[0].shape
        shape, dtype = (len(tensors), batch, heads, length, features), tensors[0].dtype
        self._take(earlier._block if earlier and earlier._could_hold(shape, dtype) else _block_for(shape, dtype))
        self._start, self._stop = 0, length
        torch.stack(list(tensors), out=self._part(0, length))

    def _take(self, block: Tensor) -> None:
        self._block, self._storage = block, block.untyped_storage()
        self._users = _torch.use_count_of(self._storage)

    def _is_shared(self) -> bool:
        return _torch.use_count_of(self._storage) != self._users

    def _could_hold(self, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
        own = self._block.shape
        is_alike = (own[:3], own[4], self._block.dtype) == (shape[:3], shape[4], dtype)
        return is_alike and shape[3] < own[3] and not self._is_shared()

    def _part(self, start: int, stop: int) -> Tensor:
        return self._block.narrow(3, start, stop - start)

    def with_space(self, length: int) -> Tensor:
        """All the tensors as one, at a greater length. The new positions are to be written, and then committed."""
        if self._start + length > self._block.shape[3] or self._is_shared():
            held, shape = self._part(self._start, self._stop), self._block.shape
            self._take(_block_for((*shape[:3], length, shape[4]), held.dtype))
            self._start, self._stop = 0, held.shape[3]
            self._part(0, self._stop).copy_(held)
        return self._part(self._start, self._start + length)

    def commit(self, length: int, kept: int) -> None:
        """A sliding window keeps only the last positions."""
        self._stop = self._start + length
        self._start = self._stop - kept

    def tensors(self) -> Sequence[Tensor]:
        return self._part(self._start, self._stop).unbind(0)

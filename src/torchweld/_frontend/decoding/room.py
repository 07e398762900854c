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
    return torch.zeros(count, batch, heads, capacity, features, dtype=dtype, device="cpu")


def _on_own_storage(part: Tensor) -> Tensor:
    """The same memory, under a storage that has no more than it. A pickle writes each tensor's whole storage."""
    start = int(part.storage_offset()) * part.itemsize
    return part.new_empty(0).set_(part.untyped_storage()[start : start + part.nbytes], 0, part.shape, part.stride())


class Room:
    """Tensors of one shape, (batch, head, position, feature), in one block with space for more positions.

    In eager each step makes new tensors. So the block is written only while nothing else has a view of it.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._fill_a_block(tensors, tensors[0].shape[2])

    def _fill_a_block(self, tensors: Sequence[Tensor], length: int) -> None:
        batch, heads, held, features = tensors[0].shape
        with torch.inference_mode(False), torch.no_grad():
            block = _block_for((len(tensors), batch, heads, length, features), tensors[0].dtype)
            torch.stack(list(tensors), out=block.narrow(3, 0, held))
            self._block, self._parts = block, list(map(_on_own_storage, block))
        self._start, self._stop = 0, held
        self._storages = [part.untyped_storage() for part in self._parts]
        self._users = self._count_users()

    def _count_users(self) -> int:
        return sum(map(_torch.use_count_of, self._storages))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of each tensor."""
        _, batch, heads, _, features = self._block.shape
        return batch, heads, self._stop - self._start, features

    def with_space(self, length: int) -> Tensor:
        """All the tensors as one, at a greater length. The new positions are to be written, and then committed."""
        if self._start + length > self._block.shape[3] or self._count_users() != self._users:
            self._fill_a_block(self.tensors(), length)
        return self._block.narrow(3, self._start, length)

    def commit(self, length: int, kept: int) -> None:
        """A sliding window keeps only the last positions."""
        self._stop = self._start + length
        self._start = self._stop - kept

    def tensors(self) -> list[Tensor]:
        """As in eager, autograd takes each for a tensor of its own, and not for a view."""
        shape, strides = self.shape, self._parts[0].stride()
        return [_torch.reinterpret(part, shape, strides, self._start * strides[2]) for part in self._parts]

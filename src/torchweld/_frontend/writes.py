"""Notices when weights change, so that what was folded and packed from them is made again."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._capture.adapters import to_host
from . import tripwires

_version = operator.attrgetter("_version")
_clock = itertools.count(1)
_last_write = 0
# For each watched tensor, when it was last written in a way that torch does not count.
_uncounted: WeakIdKeyDictionary = WeakIdKeyDictionary()


def note_writes(tensors: Iterable[torch.Tensor]) -> None:
    global _last_write
    watched = [tensor for tensor in tensors if tensor in _uncounted]
    if watched:
        now = next(_clock)
        for tensor in watched:
            _uncounted[tensor] = now
        _last_write = now


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers, and those that write through `.data`, leave a tensor's version as it was."""

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        note_writes(parameter for group in optimizer.param_groups for parameter in group["params"])

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))


def stamp_of(tensor: torch.Tensor) -> Hashable:
    # An inference tensor counts nothing, so two of them at one address are told apart by the clock alone.
    version = None if tensor.is_inference() else tensor._version
    return version, _uncounted.setdefault(tensor, next(_clock))


class WriteWatch:
    """The state of some tensors at one moment. It does not keep them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        _watch_optimizers()
        self._seen_write = _last_write
        self.stamps = [stamp_of(tensor) for tensor in tensors]
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._tripwire = tripwires.on_tensors(tensors)
        self._marks = self._quick_marks(tensors)
        # BatchNorm counts no write to its statistics, only to its number of batches. Without that, values are compared.
        buffers = [at for at, tensor in enumerate(tensors) if not isinstance(tensor, torch.nn.Parameter)]
        has_counter = any(tensors[at].dim() == 0 and tensors[at].dtype == torch.int64 for at in buffers)
        self._buffers = buffers
        self._compared = [] if has_counter else [at for at in buffers if _may_be_statistics(tensors[at])]
        self._values = self._compared_values(tensors)

    def _quick_marks(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        versions = list(map(_version, itertools.compress(tensors, self._counted)))
        return list(map(torch.Tensor.data_ptr, tensors)), versions

    def _compared_values(self, tensors: Sequence[torch.Tensor]) -> bytes:
        if not self._compared:
            return b""
        return torch.cat([to_host(tensors[at]).detach() for at in self._compared]).view(torch.uint8).numpy().tobytes()

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        untouched = self._tripwire is not None and self._tripwire.is_intact()
        marks_hold = untouched or self._quick_marks(tensors) == self._marks
        if not marks_hold or (self._compared and self._compared_values(tensors) != self._values):
            note_writes(tensors[at] for at in self._buffers)
            return False
        last_write = _last_write
        if self._seen_write != last_write:
            if [stamp_of(tensor) for tensor in tensors] != self.stamps:
                return False
            self._seen_write = last_write
        return True


def _may_be_statistics(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 1 and tensor.is_floating_point() and 0 < len(tensor) <= 1 << 14

"""Which part of the user's program runs an operator, as Python's stack shows it."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Hashable
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn


def is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "torchweld")


def user_frame(frame: FrameType) -> FrameType:
    """The first frame from this one outwards that is neither torch's nor torchweld's."""
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> Hashable:
    """Lines and columns, since the offset of one call changes when Python specialises it."""
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second)


class Caller(NamedTuple):
    forward: FrameType | None  # the outermost one, which stands for one call of the whole model
    model: object  # whose forward that is
    frame: FrameType  # of the user's code that calls the model, or the operator if there is no model
    site: Hashable  # of that call in the source
    weight: Tensor | None  # the model's first, or else the operator's

    @staticmethod
    def find(weight: Tensor | None) -> Caller:
        frame: FrameType | None = sys._getframe(1)
        forward = None
        while frame:
            forward = frame if frame.f_code.co_name in ("forward", "_call_impl") else forward
            frame = frame.f_back
        model = forward.f_locals.get("self") if forward else None
        first = next(model.parameters(), weight) if isinstance(model, nn.Module) else weight
        frame = user_frame((forward and forward.f_back) or sys._getframe(1))
        return Caller(forward, model, frame, (frame.f_code, _position(frame.f_code, frame.f_lasti)), first)

    def is_same_layer(self, earlier: Caller) -> bool:
        """A scripted module and a copy count as their original."""
        if self.model is not None and self.model is earlier.model:
            return True
        if self.weight is None and earlier.weight is None:
            return self.site == earlier.site
        return _are_equal(self.weight, earlier.weight)

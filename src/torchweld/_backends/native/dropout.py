"""Dropout's masks. The kernel carries on from the state of torch's generator, so a seed gives eager's masks."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch.fx import Node

from ..._codegen.isa import Isa
from ..._codegen.jit import address_of
from ..._kernels.twister import FRACTION_BITS, WORDS, Twister
from ..._runtime.views import ShapeMismatch, View
from ..generators import current_generator
from ..planner import Planner, is_dense

# How the state of a CPU generator begins. `left` is one more than the words that are unused.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "i8", WORDS)])
_drawing = threading.Lock()


def _draw(isa: Isa, generator: torch.Generator, flips: torch.Tensor, chance: float) -> torch.Tensor:
    """Fills a dense tensor in the order of its memory."""
    twister = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(address_of(Twister(), isa))
    with _drawing:
        state = generator.get_state()
        (fields,) = state.numpy()[: _STATE.itemsize].view(_STATE)
        words = np.append(fields["words"], WORDS + 1 - fields["left"])
        twister(words.ctypes.data, flips.data_ptr(), flips.numel(), math.ceil(chance * 2**FRACTION_BITS))
        fields["words"], fields["next"], fields["left"] = words[:WORDS], words[WORDS], WORDS + 1 - words[WORDS]
        generator.set_state(state)
    return flips


@functools.cache
def matches_torch(isa: Isa) -> bool:
    """Some builds of torch flip coins with another generator."""
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    flips = torch.empty(2, 1001, dtype=torch.bool, device="cpu")
    _draw(isa, ours, flips[0], 0.3)
    flips[1].bernoulli_(0.3, generator=theirs)
    return torch.equal(*flips) and torch.equal(ours.get_state(), theirs.get_state())


def plan_bernoulli(planner: Planner, node: Node, shape: Sequence[int], strides: Sequence[int], chance: float) -> View:
    if not is_dense(shape, strides):
        raise ShapeMismatch(f"a mask of the shape {tuple(shape)} cannot have the strides {tuple(strides)}")
    result, isa = planner.external(torch.bool, shape, strides), planner.machine.isa

    def draw(like: View) -> list[torch.Tensor]:
        flips = torch.empty_strided(like.shape, like.strides, dtype=torch.bool, device="cpu")
        return [_draw(isa, current_generator(), flips, chance)]

    planner.call(draw, [], [result.buffer], sized=(result,))
    return result

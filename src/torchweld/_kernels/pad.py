"""Padding: a fill of each border, and a copy of the middle."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._codegen.formula import number
from .._runtime.launch import Launch
from .._runtime.views import View
from .copy import launch_copy, launch_interleave
from .machine import Machine
from .map_reduce import launch_map_reduce


def launch_pad(machine: Machine, source: View, result: View, before: Sequence[int], value: float) -> list[Launch]:
    """The source starts `before` each axis of the result. A negative amount crops it."""
    launches: list[Launch] = []
    # Channels come last, since an interleaving copy can fill them as it goes.
    for axis, amount in sorted(enumerate(before), key=lambda each: each[0] == 1):
        is_zeros_after = axis == 1 and amount == 0 and value == 0 and math.copysign(1, value) > 0
        if is_zeros_after and (interleaving := launch_interleave(machine, source, result)):
            return [*launches, interleaving]
        start = min(max(amount, 0), result.shape[axis])
        stop = max(min(amount + source.shape[axis], result.shape[axis]), start)
        for border in (result.narrow(axis, 0, start), result.narrow(axis, stop, result.shape[axis] - stop)):
            if border.numel:
                launches += launch_map_reduce(machine, number(value, result.dtype), [], border)
        source, result = source.narrow(axis, start - amount, stop - start), result.narrow(axis, start, stop - start)
    return launches + launch_copy(machine, source, result)

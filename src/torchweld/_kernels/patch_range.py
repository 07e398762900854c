"""The test of whether Winograd's way was accurate for one patch.

All of a patch's outputs share one rounding error, which grows with the largest of them. So it swamps an output that is
far smaller: an exact zero, or the neighbour of a no-data value. A NaN or an overflow reaches them all.

In one column a small output may be chance. In most columns at once it comes from the input.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import lanes, loop, when
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Number, Value, constant, count_lanes, fold_lanes, intrinsic, where

# Magnitudes are compared as their bits, which are nearly their logarithms, and in which NaN is the largest.
_OCTAVE = 1 << 23
_NEAR_OVERFLOW = (127 + 100) * _OCTAVE
_NOISE = 16 * _OCTAVE  # below the largest output
_LOST_IN_BIAS = 8 * _OCTAVE
_VETO = 1 << 16


class Patch(NamedTuple):
    """Rows of one panel's columns."""

    outputs: Pointer  # a row for each, with the bias added
    bias: Pointer
    point: Pointer  # the sums at one point, which also show inputs that meet only taps of zero


def _magnitude(x: Value) -> Value:
    return abs(x).bits_as(torch.int32)


_most, _least = functools.partial(intrinsic, "smax"), functools.partial(intrinsic, "smin")


@dataclass(frozen=True)
class RangeTest:
    outputs: int
    width: int
    ratio: int  # of a column's largest output to its smallest, above which its range is wide
    is_dense: bool  # every column is known to read every input, so that a few columns can speak for all

    def fails(self, patch: Patch, is_wanted: Callable[[Value], Value]) -> Value:
        """`is_wanted` tells the outputs that lie inside the result."""
        failed = Variable(constant(False, torch.bool))
        with when(~self._passes_at_a_glance(patch) if self.is_dense else constant(True, torch.bool)):
            failed.value = self._fails_by_vote(patch, is_wanted)
        return failed.value

    @property
    def _wide(self) -> int:
        return round(math.log2(self.ratio) * _OCTAVE)

    def _size(self, patch: Patch, output: Number, column: Number) -> Value:
        span = Span(column, lanes())
        return _magnitude((patch.outputs + output * self.width)[span] - patch.bias[span])

    def _passes_at_a_glance(self, patch: Patch) -> Value:
        """Looks at the first vector of columns alone."""
        sizes = [self._size(patch, output, 0) for output in range(self.outputs)]
        high = functools.reduce(_most, sizes, _magnitude(patch.point[Span(0, lanes())]))
        low = functools.reduce(_least, sizes)
        is_narrow = _least(low + self._wide, _NEAR_OVERFLOW) > _most(high, self._wide)
        return count_lanes(is_narrow) > lanes() // 4

    def _fails_by_vote(self, patch: Patch, is_wanted: Callable[[Value], Value]) -> Value:
        """It fails if over three quarters of the columns have a wide range."""
        votes = Variable(constant(0, torch.int32, lanes()))
        with loop(0, self.width, lanes()) as column:
            span = Span(column, lanes())
            high = Variable(_magnitude(patch.point[span]))
            low = Variable(constant(_NEAR_OVERFLOW, torch.int32, lanes()))
            with loop(0, self.outputs) as output:
                size = self._size(patch, output, column)
                high.value = _most(high.value, size)
                low.value = where(is_wanted(output), _least(low.value, size), low.value)
            octaves = high.value - low.value
            vote = where(octaves > self._wide, constant(1, torch.int32), -3)
            if not self.is_dense:
                vote = where(octaves > _NOISE, _VETO, vote)
            has_a_say = high.value > _most(_magnitude(patch.bias[span]) - _LOST_IN_BIAS, 0)
            votes.value += where(high.value >= _NEAR_OVERFLOW, _VETO, where(has_a_say, vote, 0))
        return fold_lanes(operator.add, votes.value) > 0

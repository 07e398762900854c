"""Compares the strides of a trace's results, and which of them share memory, with those of an eager call.

A trace sees every argument as dense. With gaps in its memory, eager may copy where the trace took a view.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from ..._backends.constants import RunInEager
from ..._backends.planner import is_dense
from ..._capture.errors import NeedsPython
from ..._capture.symbols import memory_order
from ..._capture.trace import Output, Trace
from ..._ir.graph import Input
from ..._ir.sizes import SizeValues


def _with_gaps(inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    return {at: x for at, x in enumerate(inputs) if type(x) is not int and not is_dense(x.shape, x.stride())}


def _pattern(tensor: torch.Tensor) -> Hashable:
    """All that torch asks of a layout when it chooses between a view and a copy, or orders a result's axes."""
    axes = list(zip(tensor.shape, tensor.stride()))
    pairs = itertools.permutations(axes, 2)
    return (
        *((min(size, 2), min(stride, 2)) for size, stride in axes),
        *((outer > stride, outer == size * stride) for (_, outer), (size, stride) in pairs),
    )


def _patterns(gaps: dict[int, torch.Tensor]) -> Hashable:
    return tuple((at, _pattern(tensor)) for at, tensor in gaps.items())


def _results(traced: Trace, leaves: Sequence[object]) -> list[tuple[Output, torch.Tensor]]:
    """Each with eager's tensor."""
    pairs = zip(traced.outputs, leaves)
    return [(out, x) for out, x in pairs if isinstance(out, Output) and torch.is_tensor(x) and x.is_cpu and x.numel()]


def _misplaced(traced: Trace, sizes: SizeValues, leaves: Sequence[object]) -> Iterator[tuple[Output, torch.Tensor]]:
    wholes: Any = traced.graph.output_node().args[0]
    for output, tensor in _results(traced, leaves):
        if output.is_result:
            strides = sizes.shape(output.view.strides if output.view else wholes[output.position][1])
            if any(size > 1 and true != guess for size, true, guess in zip(tensor.shape, tensor.stride(), strides)):
                yield output, tensor


def _shares_otherwise(traced: Trace, inputs: Sequence[Any], leaves: Sequence[object]) -> bool:
    """Whether a new tensor of the trace's is a view in eager, or the other way round."""
    given = {x.untyped_storage(): at for at, x in enumerate(inputs) if type(x) is not int}
    places: dict[torch.UntypedStorage, set[int | None]] = {}
    for output, tensor in _results(traced, leaves):
        is_given = not output.is_result and output.position < len(inputs) and output.position not in traced.written
        if is_given != (tensor.untyped_storage() in given) and (is_given or output.is_result):
            return True
        places.setdefault(tensor.untyped_storage(), set()).add(output.position if output.is_result else None)
    positions = [position for found in places.values() for position in found if position is not None]
    return any(len(found) > 1 for found in places.values()) or len(positions) > len(set(positions))


def follow_eager_layouts(traced: Trace, inputs: Sequence[Input], leaves: Sequence[object]) -> None:
    """Where fake tensors guessed a result's strides wrongly, the trace takes eager's."""
    sizes = traced.guard.admit(inputs)
    if sizes is None or _with_gaps(inputs):
        return
    if _shares_otherwise(traced, inputs, leaves):
        raise NeedsPython("the results share memory otherwise than tracing foresaw")
    node: Any = traced.graph.output_node()
    wholes = list(node.args[0])
    viewed = {leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and leaf.is_result and leaf.view}
    for output, tensor in _misplaced(traced, sizes, leaves):
        # A training step is traced apart, and would guess again.
        if traced.dependencies or output.position in viewed or not is_dense(tensor.shape, tensor.stride()):
            raise NeedsPython("a result has other strides than tracing foresaw")
        traced.guard = traced.guard.keeping_ones(inputs)  # an axis of one often lets eager take a view
        value, _ = wholes[output.position]
        shape, order = value.meta["spec"].shape, memory_order(tensor)
        inner_axes = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
        wholes[output.position] = value, tuple(math.prod(shape[axis] for axis in axes) for axes in inner_axes)
    node.args = (wholes,)


class GapCheck:
    """Learns from one eager run for each pattern of gaps in the arguments whether a trace serves that pattern."""

    def __init__(self, traced: Trace) -> None:
        self._traced = traced
        self._serves: dict[Hashable, bool] = {}
        # Eager's views and copies of an input, and its writes to one, depend on strides that the trace did not see.
        returned = {leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and not leaf.is_result}
        self._shared = returned.union(traced.written)

    @property
    def has_served(self) -> bool:
        return any(self._serves.values())

    def knows(self, inputs: Sequence[Input]) -> bool:
        return _patterns(_with_gaps(inputs)) in self._serves

    def compare(self, inputs: Sequence[Input], sizes: SizeValues, leaves: Sequence[object]) -> None:
        """`leaves` are eager's."""
        traced, gaps = self._traced, _with_gaps(inputs)
        if gaps and (any(_misplaced(traced, sizes, leaves)) or _shares_otherwise(traced, inputs, leaves)):
            self._serves[_patterns(gaps)] = False

    def accept(self, inputs: Sequence[Input]) -> None:
        self._serves[_patterns(_with_gaps(inputs))] = True

    def check(self, inputs: Sequence[Input], reads_strides: bool) -> None:
        gaps = _with_gaps(inputs)
        if not self._shared.isdisjoint(gaps):
            raise RunInEager(
                "an argument with gaps in its memory is changed in place, or it or a view of it is returned"
            )
        if gaps and reads_strides:
            raise RunInEager("an argument has gaps in its memory, and forward reads strides")
        if not self._serves.get(_patterns(gaps), True):
            raise RunInEager("gaps in an argument's memory change a result's strides, or what it shares memory with")

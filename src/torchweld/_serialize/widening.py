"""A loaded model cannot trace again, so saving traces the sizes that a first trace tends to leave out.

Those are an image's height and width, and the sizes on which models and torch branch: one, and those past a bound.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import sympy
import torch

from .._capture.errors import Uncapturable
from .._capture.symbols import ShapeGuard, empty_in_order, memory_order, sizes_of
from .._capture.trace import Trace, trace
from .._ir.graph import Spec
from .._ir.sizes import SizeValues
from .captures import Capture, given_specs

_MOST_TRIES = 12  # for each kind of call
_MOST_GROWTH = 32  # over the example, since each new trace is run once in eager

Shapes = list[list[int]]


def widened(captures: Sequence[Capture]) -> list[Capture]:
    """The model's own traces stay first, so the calls that it has seen give the same bits."""
    kinds: dict[object, list[Capture]] = defaultdict(list)
    for capture in captures:
        types = tuple((spec.dtype, len(spec.shape)) for spec in capture.inputs)
        kinds[capture.function, capture.autocast, capture.default_dtype, types].append(capture)
    return [*captures, *(more for kind in kinds.values() for more in _more_of(kind))]


def _more_of(kind: list[Capture]) -> Iterator[Capture]:
    tried: list[Shapes] = []
    most = _MOST_GROWTH * max(_elements(capture.example or []) for capture in kind)
    for capture in kind:  # which grows
        if capture.example is None or capture.default_dtype != torch.get_default_dtype():
            continue
        for shapes in _neighbours(capture.example, capture.trace.guard):
            if shapes in tried or len(tried) == _MOST_TRIES or _elements(shapes) > most:
                continue
            inputs = [torch.empty(shape, device="meta") for shape in shapes]
            if not any(each.trace.guard.admit(inputs) for each in kind):
                tried.append(shapes)
                if more := _traced_at(capture, capture.example, shapes):
                    kind.append(more)
                    yield more


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _neighbours(example: Shapes, guard: ShapeGuard) -> Iterator[Shapes]:
    """Equal sizes on the same axis change together, as a mask's does with its tokens'."""
    others: dict[tuple[int, int], set[int]] = defaultdict(set)
    for shape in example:
        for axis, size in enumerate(shape):
            is_image_side = axis and len(shape) > 3
            others[axis, size] |= {2 * size} if is_image_side else {1, 2 * size}
    for bound in guard.conditions:
        if isinstance(bound, sympy.Le) and bound.lhs.is_Symbol and bound.rhs.is_Integer:
            position, bounded = guard.symbols[str(bound.lhs)]
            others[bounded or 0, example[position][bounded or 0]].add(int(bound.rhs) + 1)
    for changed, sizes in others.items():
        for other in sorted(sizes):
            yield [[other if place == changed else place[1] for place in enumerate(shape)] for shape in example]


def _traced_at(capture: Capture, example: Shapes, shapes: Shapes) -> Capture | None:
    known = SizeValues({name: example[at][axis or 0] for name, (at, axis) in capture.trace.guard.symbols.items()})
    inputs = [_ones_like(spec, known, shape) for spec, shape in zip(capture.inputs, shapes)]
    with torch.no_grad(), torch.autocast("cpu", capture.autocast, enabled=capture.autocast is not None):
        traced, tensors = _widest_trace(capture, inputs), [*inputs, *capture.state]
        if traced is None or any(at >= len(tensors) for at in traced.written):
            return None
        specs = given_specs(traced)[: len(inputs)]
        changes = zip(*(itertools.chain(*each) for each in (example, shapes, [spec.shape for spec in specs])))
        if any(old != new > 1 and type(size) is int for old, new, size in changes):
            return None  # the model fixes this size, and one more value of it serves nobody
        # Fake tensors accept shapes that real tensors refuse, so eager has the last word. Any error is its "no".
        tensors = [tensor.clone() if at in traced.written else tensor for at, tensor in enumerate(tensors)]
        with contextlib.suppress(Exception), torch.random.fork_rng([], traced.is_random):
            capture.function(tensors[: len(inputs)], tensors[len(inputs) :], None)
            return replace(capture, trace=traced, inputs=specs, example=shapes)
    return None


def _widest_trace(capture: Capture, inputs: Sequence[torch.Tensor]) -> Trace | None:
    """Some models can be traced at a size of one only if that size is fixed."""
    sizes = sizes_of(inputs)
    choices = frozenset(sizes), frozenset(place for place, size in sizes.items() if size > 1 or not place[1])
    for varying in dict.fromkeys(choices):
        with contextlib.suppress(Uncapturable):
            traced = trace(capture.function, inputs, capture.state, varying)
            if traced.guard.admit(inputs):
                return traced
    return None


def _ones_like(spec: Spec, known: SizeValues, shape: Sequence[int]) -> torch.Tensor:
    outline = torch.empty_strided(known.shape(spec.shape), known.shape(spec.strides or ()), device="meta")
    return empty_in_order(shape, memory_order(outline), spec.dtype).fill_(1)

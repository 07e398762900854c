"""A copy between layouts whose contiguous axes differ, a square of vectors at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._codegen.control import blocks, lanes, loop, partial_span, when
from .._codegen.memory import Pointer, Span
from .._codegen.values import Value, shuffle, smaller
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_min
from .._runtime.views import View, merge_axes
from .access import offset_of, padded, share, unravel
from .machine import Machine, ceil_div

_OUTER_AXES = 4
_PATCH = 64  # each side of what is moved together, so that both tensors are touched in runs of cache lines
_LEAST_AREA = 48  # below this, a square is mostly padding


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Lane j of vector i becomes lane i of vector j."""
    rows, count = list(vectors), len(vectors)
    for half in (count >> level for level in range(1, count.bit_length())):
        low = [count + lane - half if lane & half else lane for lane in range(count)]
        high = [count + lane if lane & half else lane + half for lane in range(count)]
        for at in (at for at in range(count) if not at & half):
            pair = rows[at], rows[at + half]
            rows[at], rows[at + half] = shuffle(*pair, low), shuffle(*pair, high)
    return rows


def emit_square(
    source: Pointer, source_pitch: Int, target: Pointer, target_pitch: Int, rows: Int, columns: Int
) -> None:
    """Moves up to a square of the source's rows and columns."""
    whole = (rows >= lanes()) & (columns >= lanes())
    with when(whole):
        vectors = transposed([(source + source_pitch * row)[Span(0, lanes())] for row in range(lanes())])
        for column, vector in enumerate(vectors):
            (target + target_pitch * column)[Span(0, lanes())] = vector
    with when(~whole):
        read, written = partial_span(0, columns), partial_span(0, rows)
        vectors = transposed([(source + source_pitch * smaller(row, rows - 1))[read] for row in range(lanes())])
        for column, vector in enumerate(vectors):
            with when(columns > column):
                (target + target_pitch * column)[written] = vector


class _Side(NamedTuple):
    start: Memory
    outer: tuple[Int, ...]
    pitch: Int


class _Args(NamedTuple):
    source: _Side
    target: _Side
    patches: tuple[Int, ...]  # the outer axes, then along the source's rows and its columns
    rows: Int
    columns: Int
    tasks: Int


@dataclass(frozen=True)
class Transpose:
    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        with loop(*share(math.prod(args.patches), args.tasks, task)) as patch:
            *outer, top, left = unravel(patch, args.patches)
            source, target = (side.start + offset_of(outer, side.outer) for side in (args.source, args.target))
            down, across = (
                blocks(at * _PATCH, smaller((at + 1) * _PATCH, size), lanes())
                for at, size in ((top, args.rows), (left, args.columns))
            )
            with down as (row, rows), across as (column, columns):
                corner, mirrored = row * args.source.pitch + column, column * args.target.pitch + row
                emit_square(source + corner, args.source.pitch, target + mirrored, args.target.pitch, rows, columns)


def launch_transpose(machine: Machine, source: View, target: View) -> Launch | None:
    """None if the copy is no transposition."""
    order = target.order
    sizes, (reads, writes) = merge_axes(
        source.permute(order).shape, [v.permute(order).strides for v in (source, target)]
    )
    if source.dtype.itemsize not in (2, 4) or 1 not in reads[:-1] or writes[-1] != 1 or len(sizes) > _OUTER_AXES + 2:
        return None
    across = reads.index(1)
    rows, columns = sizes.pop(), sizes.pop(across)
    if rows * columns < _LEAST_AREA:
        return None
    source_pitch, target_pitch, _, _ = reads.pop(), writes.pop(across), reads.pop(across), writes.pop()
    patches = (*padded(sizes, _OUTER_AXES, 1), ceil_div(rows, _PATCH), ceil_div(columns, _PATCH))
    tasks = sym_min(machine.task_count(target.numel / 2), math.prod(patches))
    sides = (
        _Side(source, padded(reads, _OUTER_AXES, 0), source_pitch),
        _Side(target, padded(writes, _OUTER_AXES, 0), target_pitch),
    )
    return Launch(Transpose(), _Args(*sides, patches, rows, columns, tasks), tasks)

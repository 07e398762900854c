"""Rules for look-ups, concatenation and padding."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from ..._codegen.formula import Formula, operand
from ..._ir import compute, movement, writes
from ..._ir.graph import Level, Size, dtype_of, level_of, shape_of
from .builder import Builder, Declined, broadcast_shape, lowers, positive_axes
from .dry_run import dry_run

aten = torch.ops.aten


def _take(
    b: Builder, source: Node, axes: Sequence[int], rest: Sequence[Size], indices: Sequence[Node], wraps: bool
) -> Node:
    """Looks up `axes` of the source. Its other axes take the shape `rest`, which lines them up with the result."""
    if not shape_of(source) or any(dtype_of(index) not in (torch.int64, torch.int32) for index in indices):
        raise Declined("needs integer indices into a tensor with axes")
    order = [*axes, *(axis for axis in range(len(shape_of(source))) if axis not in axes)]
    table = b.reshape(b.permute(source, order), [*(shape_of(source)[axis] for axis in axes), *rest])
    terms = tuple(operand(position, dtype_of(index)) for position, index in enumerate(indices, 1))
    shape = broadcast_shape([rest, *map(shape_of, indices)])
    return b.map_reduce(Formula("take", dtype_of(source), terms, (0, wraps)), [table, *indices], shape)


def _index(b: Builder, x: Node, indices: Sequence[Node | None], wraps: bool) -> Node:
    """NumPy's rule: the indices' shape takes the place of the indexed axes if they are neighbours, else comes first."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    others = [size for axis, size in enumerate(shape_of(x)) if axis not in axes]
    leading = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    rank = len(broadcast_shape([shape_of(index) for index in given]))
    aligned = [b.reshape(index, (*shape_of(index), *[1] * (len(others) - leading))) for index in given]
    return _take(b, x, axes, [*others[:leading], *[1] * rank, *others[leading:]], aligned, wraps)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, x: Node, indices: Sequence[Node | None]) -> Node:
    return _index(b, x, indices, wraps=True)


@lowers(aten.embedding)
def embedding(b: Builder, table: Node, indices: Node, *_: object) -> Node:
    rows = _index(b, table, [indices], wraps=False)
    rows.meta["level"] = Level.RUNTIME
    return rows


def is_wide_look_up(operator: object, inputs: Sequence[Node]) -> bool:
    """Rows for each position are looked up at each call. Kept ready, they would cost every new length their memory."""
    return operator is aten.embedding.default and level_of(inputs[1]) is Level.SIZED and shape_of(inputs[0])[-1] >= 64


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    b: Builder,
    table: Node,
    indices: Node,
    offsets: Node,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    factors: Node | None = None,
    has_last: bool = False,
    skipped: int = -1,
) -> list[Node | None]:
    if any(map(b.is_read, (1, 2, 3))):
        raise Declined("the gradient needs more than the bags")
    has_vectors = all(len(shape_of(each)) == 1 for each in (indices, offsets))
    fits = not factors or (mode == 0 and (shape_of(factors), dtype_of(factors)) == (shape_of(indices), dtype_of(table)))
    are_whole = {dtype_of(indices), dtype_of(offsets)} <= {torch.int64, torch.int32}
    if not (
        has_vectors
        and fits
        and are_whole
        and dtype_of(table).is_floating_point
        and (b.eager_strides() or ())[1:] == (1,)
    ):
        raise Declined("needs a table with contiguous rows, and lists of indices and offsets")
    args = table, indices, offsets, factors, ("sum", "mean", "max")[mode], has_last, skipped
    return [b.add_result(compute.bags, *args), None, None, None]


@lowers(aten.index_select)
def index_select(b: Builder, x: Node, axis: int, indices: Node) -> Node:
    listed = b.reshape(indices, shape_of(indices) or (1,))
    return _index(b, x, [*[None] * (axis % max(len(shape_of(x)), 1)), listed], wraps=False)


@lowers(aten.gather)
def gather(b: Builder, x: Node, axis: int, indices: Node, **_: object) -> Node:
    shape = shape_of(indices)
    if len(shape) != len(shape_of(x)) or not shape:
        raise Declined("needs integer indices into a tensor with axes")
    axis %= len(shape)
    for other, size in enumerate(shape):
        x = x if other == axis else b.narrow(x, other, 0, size)
    return _take(b, x, [axis], [1 if other == axis else size for other, size in enumerate(shape)], [indices], False)


@lowers(aten.flip, torch.ops.prims.rev)
def flip(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    shape = shape_of(x)
    if not axes or not shape:
        return x
    axes = positive_axes(axes, x)
    places = [b.counting(shape[axis], trailing=len(shape) - 1 - axis) for axis in axes]
    backwards = [b.map(lambda place: -1 - place, each, dtype=torch.int64) for each in places]
    return _take(b, x, axes, [1 if axis in axes else size for axis, size in enumerate(shape)], backwards, wraps=True)


@lowers(aten.cat)
def cat(b: Builder, pieces: Sequence[Node], axis: int = 0) -> Node:
    filled = [b.cast(piece, b.result.dtype) for piece in pieces if 0 not in shape_of(piece)]
    if not filled:
        raise Declined("a tensor is empty")
    return filled[0] if len(filled) == 1 else b.add_result(movement.concat, filled, axis % len(b.result.shape))


@lowers(writes.append, free=True, effects=True)
def append(b: Builder, x: Node, new: Node) -> Node:
    node = b.add_result(writes.append, x, new)
    node.meta["has_effect"] = True
    return node


@lowers(aten.constant_pad_nd)
def pad(b: Builder, x: Node, amounts: Sequence[Size], value: float = 0) -> Node:
    amounts = [*amounts, *[0] * (2 * len(shape_of(x)) - len(amounts))]
    if all(amount == 0 for amount in amounts):
        return x
    dry_run(b, x, (1, 0), value)
    value = bool(value) if b.result.dtype == torch.bool and isinstance(value, float) else value
    return b.add_result(movement.pad, x, tuple(amounts[-2::-2]), tuple(amounts[::-2]), value)

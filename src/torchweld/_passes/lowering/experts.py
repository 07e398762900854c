"""Rules for a mixture of experts: choosing each token's best few, sorting by expert, and the grouped product.

Sorting, counting and `topk` have kernels only in that role, where the keys are few and small.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from ..._codegen.formula import HALF_DTYPES
from ..._ir import compute, routing
from ..._ir.compute import SUM
from ..._ir.graph import Size, arguments, dtype_of, is_constant, shape_of, with_ancestors
from .builder import Builder, Declined, lowers
from .indexing import gather, index_select
from .layers import require_float
from .reductions import running_sum

aten = torch.ops.aten
_NO_KERNEL = "no kernel for this operator"
_KEEP_VALUES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.clone.default,
    aten._to_copy.default,
)


def _readers(node: Node, result: int | None = None) -> list[Node]:
    """Of a captured node, or of one of its results, through views and casts."""
    if result is not None:
        items = [user for user in node.users if user.target is operator.getitem and user.args[1] == result]
        return [reader for item in items for reader in _readers(item)]
    return [reader for user in node.users for reader in (_readers(user) if user.target in _KEEP_VALUES else [user])]


def _bins_of(sort: Node) -> int | None:
    """If the sorted keys are counted, in one bin for each whole number."""
    if sort.target is aten.sort.default and len(sort.args) == 1 and not sort.kwargs:
        for reader in (each for each in _readers(sort, 0) if each.target is aten.histc.default):
            bins, *bounds = arguments(reader)[1:] or [None]
            if type(bins) is int and bins > 1 and bounds == [0, bins - 1]:
                return bins
    return None


def _part(b: Builder, whole: Node, name: str) -> Node:
    keys, bins = arguments(whole)
    lengths, at = routing.lengths_of_parts(shape_of(keys)[0], bins), routing.PARTS.index(name)
    part = b.narrow(whole, 0, sum(lengths[:at]), lengths[at])
    part.meta["part"] = name
    return part


def _sort_behind(x: Node, name: str) -> Node:
    """The counting sort of which `x` is this part, perhaps in another dtype."""
    if x.target is compute.map_reduce and [term.op for term in arguments(x)[0].terms] == ["operand", "cast"]:
        x = x.all_input_nodes[0] if dtype_of(x) in (torch.float32, torch.int32) else x
    if x.meta.get("part") != name:
        raise Declined(_NO_KERNEL)
    return x.all_input_nodes[0]


@lowers(aten.topk.default)
def topk(
    b: Builder, x: Node, count: Size, axis: int = -1, largest: bool = True, _: bool = True, **__: object
) -> list[Node]:
    is_usual = largest and axis in (-1, len(shape_of(x)) - 1) and type(count) is type(shape_of(x)[-1]) is int
    is_sorted = not b.captured.kwargs and len(b.captured.args) < 5
    if not (is_usual and is_sorted and dtype_of(x).is_floating_point and any(map(_bins_of, _readers(b.captured, 1)))):
        raise Declined(_NO_KERNEL)
    # Scores from 16-bit numbers are often equal, and rounding decides among the best few anyway.
    since_the_layer = with_ancestors(x, lambda node: node.target in compute.CONTRACTIONS)
    sources = [source for node in since_the_layer for source in (node, *node.all_input_nodes)]
    is_exact = not any(getattr(each.meta["spec"], "dtype", None) in HALF_DTYPES for each in sources)
    places = b.add(routing.top_places, x, count, is_exact, shape=b.result.shape, dtype=torch.int64)
    return [gather(b, x, -1, places), places]


@lowers(aten.sort.default)
def sort(b: Builder, keys: Node, *_: object, **__: object) -> list[Node]:
    bins = _bins_of(b.captured)
    if bins is None or len(shape_of(keys)) != 1 or dtype_of(keys) != torch.int64:
        raise Declined(_NO_KERNEL)
    length = sum(routing.lengths_of_parts(shape_of(keys)[0], bins))
    whole = b.add(routing.counting_sort, keys, bins, shape=(length,), dtype=torch.int64)
    return [_part(b, whole, "ordered"), _part(b, whole, "order")]


@lowers(aten.histc.default)
def histc(b: Builder, x: Node, *settings: object) -> Node:
    whole = _sort_behind(x, "ordered")
    if settings != (bins := arguments(whole)[1], 0, bins - 1):
        raise Declined(_NO_KERNEL)
    return b.cast(_part(b, whole, "counts"), b.result.dtype)


@lowers(aten.cumsum.default)
def cumsum(b: Builder, x: Node, axis: int, **_: object) -> Node:
    try:
        whole = _sort_behind(x, "counts")
    except Declined:
        return running_sum(b, x, axis)
    return b.cast(_part(b, whole, "ends"), b.result.dtype)


@lowers(aten.index_copy.default)
def unsort(b: Builder, x: Node, axis: int, places: Node, values: Node) -> Node:
    whole = _sort_behind(places, "order")
    if (shape_of(x), dtype_of(x)) != (shape_of(values), dtype_of(values)):
        raise Declined(_NO_KERNEL)
    return index_select(b, values, axis, _part(b, whole, "ranks"))


@lowers(aten._grouped_mm.default)
def grouped_product(
    b: Builder, x: Node, weights: Node, offs: Node | None = None, *rest: object, **more: object
) -> Node:
    require_float(b, x, weights)
    is_plain = len(shape_of(x)) == 2 and len(shape_of(weights)) == 3 and not any((*rest, *more.values()))
    if not (is_plain and offs and is_constant(weights)):
        raise Declined(_NO_KERNEL)
    whole, (experts, depth, columns) = _sort_behind(offs, "ends"), shape_of(weights)
    if (shape_of(arguments(whole)[0])[0], arguments(whole)[1]) != (shape_of(x)[0], experts):
        raise Declined(_NO_KERNEL)
    stacked, ends = b.reshape(b.permute(weights, (0, 2, 1)), (experts * columns, depth)), _part(b, whole, "ends")
    return b.add_result(compute.linear, x, stacked, None, SUM.to(b.result.dtype), [], 0, None, ends)

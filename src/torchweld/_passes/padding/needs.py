"""Finds, from the results backwards, which positions of each value are needed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._ir import compute, movement
from ..._ir.arguments import AttentionArgs, ContractionArgs, MapReduceArgs, PermuteArgs, ViewArgs, tables_of
from ..._ir.graph import Level, Sizes, arguments, level_of, shape_of
from .filters import Filter, Sliced, Visible, gates_of, picks_of, same_size
from .finite import stays_finite


class Need(NamedTuple):
    """Only the positions that some filter lets through. Where there is no Need, all are needed."""

    axes: tuple[int, int]  # of the batch and of the positions
    filters: frozenset[Filter]

    @property
    def leaks_nan(self) -> bool:
        return any(each.leaks_nan for each in self.filters)

    def on(self, batch: int, position: int) -> Need:
        return self._replace(axes=(batch, position))


Demand = tuple[Node, Need | None]  # a source, and what one reader needs of it
_HEADS = 0, 2  # the axes in attention


class Needs:
    def __init__(self, graph: Graph) -> None:
        self.early = _early_nodes(graph)
        self.partial: dict[Node, Need] = {}  # the nodes whose other positions may hold anything
        self.demands: dict[Node, list[Demand]] = {}  # of each reader
        asked: dict[Node, Need | None] = {}
        for node in reversed(graph.nodes):
            need = None if node in self.early else asked.get(node)
            passed = list(self._passed_on(node, need)) if need else []
            if need and passed:
                self.partial[node] = need
            demands = [*passed, *self._made_by(node, {source for source, each in passed if each})]
            named = {source for source, _ in demands}
            self.demands[node] = demands + [(each, None) for each in node.all_input_nodes if each not in named]
            for source, each in self.demands[node]:
                asked[source] = _joined(asked[source], each) if source in asked else each

    def _passed_on(self, node: Node, need: Need) -> Iterator[Demand]:
        """Nothing, unless each position of the node comes from the same position of its sources alone."""
        shape = shape_of(node)
        if node.target is compute.linear:
            args = ContractionArgs(node)
            is_safe = not need.leaks_nan or stays_finite(args.epilogue, [None, *args.operands])
            if is_safe and len(shape) - 1 not in need.axes and not args.has_experts:
                yield from ((args.x, need), (args.weight, None))
                yield from (_broadcast(each, shape, need) for each in args.operands)
        elif node.target is compute.map_reduce:
            mapped = MapReduceArgs(node)
            is_safe = not need.leaks_nan or _is_for_int8(node) or stays_finite(mapped.formula, mapped.operands)
            if (
                is_safe and set(need.axes).isdisjoint(mapped.axes) and not mapped.formula.uses("take", "nonzero")
            ):  # which may raise
                yield from (_broadcast(each, shape, need) for each in mapped.operands)
        elif node.target is compute.attention:
            if need.axes == _HEADS and not AttentionArgs(node).causal and not AttentionArgs(node).bias:
                yield AttentionArgs(node).query, need
        elif node.target is movement.concat:
            pieces, axis = arguments(node)
            yield from ((each, need) for each in pieces if axis not in need.axes)
        elif node.target in movement.VIEWS and (axes := _axes_in_source(node, need.axes)):
            yield ViewArgs(node).x, need.on(*axes)

    def _made_by(self, node: Node, passed_on: set[Node]) -> Iterator[Demand]:
        """What the node leaves unread by itself."""
        if node.target is compute.attention:
            args = AttentionArgs(node)
            keys = None
            if args.mask in self.early and not args.causal and not args.bias and (visible := Visible.of(args)):
                keys = Need(_HEADS, frozenset({visible}))
            yield from ((args.key, keys), (args.value, keys))
            yield from ((each, None) for each in (args.query, args.mask) if each and each not in passed_on)
        elif node.target in (movement.select, movement.narrow) and not passed_on:
            if sliced := Sliced.of(node):
                yield ViewArgs(node).x, Need((0, 1), frozenset({sliced}))
        elif node.target is compute.map_reduce and not passed_on:
            mapped = MapReduceArgs(node)
            found = {at: Need((0, 1), frozenset(gates)) for at, gates in gates_of(node, self.early).items()}
            found |= {at: Need(axes, frozenset({pick})) for at, (axes, pick) in picks_of(node, self.early).items()}
            tables = tables_of(mapped.formula)
            for at, source in enumerate(mapped.operands):
                yield source, found.get(at) if at in tables or shape_of(source)[:-1] == mapped.shape[:-1] else None


def _early_nodes(graph: Graph) -> set[Node]:
    """Those that come from the inputs by no layer. They are computed whole, and may be computed first."""
    early = set[Node]()
    for node in graph.nodes:
        is_plain = node.target in (compute.map_reduce, compute.running_sum, *movement.VIEWS) or "reason" in node.meta
        is_plain = is_plain and not node.meta.get("has_effect") and early.issuperset(node.all_input_nodes)
        if node.op == "placeholder" or (node.op != "output" and (is_plain or level_of(node) is not Level.RUNTIME)):
            early.add(node)
    return early


def _is_for_int8(node: Node) -> bool:
    """Eager has no such step."""
    return node.meta["operators"] == ("to int8",)


def _joined(one: Need | None, other: Need | None) -> Need | None:
    return one._replace(filters=one.filters | other.filters) if one and other and one.axes == other.axes else None


def _broadcast(source: Node, shape: Sizes, need: Need) -> Demand:
    own = shape_of(source)
    batch, position = (axis - (len(shape) - len(own)) for axis in need.axes)
    has_both = min(batch, position) >= 0 and [own[batch], own[position]] == [shape[axis] for axis in need.axes]
    return source, need.on(batch, position) if has_both else None


def _axes_in_source(view: Node, axes: tuple[int, int]) -> list[int]:
    """Empty unless the view leaves both axes whole."""
    shape, source = shape_of(view), shape_of(ViewArgs(view).x)
    found: list[int | None] = [None]
    if view.target is movement.permute:
        found = [PermuteArgs(view).order[axis] for axis in axes]
    elif view.target is movement.reshape:
        found = [_axis_before_reshape(source, shape, axis) for axis in axes]
    elif view.target is movement.select:
        found = [axis + (axis >= arguments(view)[1]) for axis in axes]
    elif view.target is movement.narrow:
        found = [None if axis == arguments(view)[1] else axis for axis in axes]
    elif view.target is movement.expand and len(source) == len(shape):
        found = [axis if source[axis] == shape[axis] else None for axis in axes]
    whole = [axis for axis in found if axis is not None]
    return whole if len(set(whole)) == 2 else []


def _axis_before_reshape(source: Sizes, shape: Sizes, axis: int) -> int | None:
    kept = (at for at, size in enumerate(source) if size == shape[axis] and same_size(source[:at], shape[:axis]))
    return next(kept, None)

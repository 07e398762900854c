"""Turns the trace of a call that concatenates onto a cache into one that writes only the new positions."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from ..._capture.symbols import Place, ShapeGuard
from ..._capture.trace import Output, Trace
from ..._capture.tracer import Geometry
from ..._ir import writes
from ..._ir.graph import Level, Size, Sizes, Spec, add_node, arguments, dtype_of, results_of, shape_of, spec_of
from ..._ir.sizes import SizeValues
from ..._runtime.garbage import collecting_rarely
from ..io.caches import Field

aten = torch.ops.aten
NUMBERS = "numbers"  # the size of the last input, which holds 0, 1, 2 and so on


class Group(NamedTuple):
    """Cached tensors that grow alike. The graph takes them as one input, with the new positions still to be written."""

    fields: list[Field]
    position: int  # of that input
    length: Size  # with the new positions
    kept: Size  # how many stay in the cache


class AppendingTrace(NamedTuple):
    trace: Trace  # its outputs are the original's, with None for each appended tensor
    groups: list[Group]
    sources: list[int]  # for each input but the last, its position in the original
    counts: list[Size]  # that the last input must reach


@functools.cache
def _numbers(count: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.arange(count, device="cpu")


def with_numbers(appending: AppendingTrace, sizes: SizeValues) -> tuple[torch.Tensor, SizeValues]:
    """The last input, and the sizes with its length among them."""
    numbers = _numbers(1 << max(sizes.shape(appending.counts), default=0).bit_length())
    return numbers, SizeValues({**sizes.symbols, NUMBERS: len(numbers)})


class _Append(NamedTuple):
    field: Field
    cached: Node
    new: Node
    joined: Node
    kept: Size


def _kept_length(joined: Node, strides: Sizes, view: Geometry | None) -> Size | None:
    """None unless the view is of the last positions."""
    batch, heads, length, features = shape_of(joined)
    if view is None:
        return length
    if view.strides != strides or (*view.shape[:2], view.shape[3]) != (batch, heads, features):
        return None
    return view.shape[2] if sympy.expand(view.offset - (length - view.shape[2]) * strides[2]) == 0 else None


def _append_to(traced: Trace, field: Field, cached: Node) -> _Append | None:
    """If the call leaves the field's tensor with more positions, and has no other use for it."""
    leaf = traced.outputs[field.after]
    if not isinstance(leaf, Output) or not leaf.is_result:
        return None
    joined, strides = results_of(traced.graph)[leaf.position]
    if joined.target is not aten.cat.default or list(cached.users) != [joined]:
        return None
    pieces, *axis = arguments(joined)
    if len(pieces) != 2 or axis not in ([2], [-2]):
        return None
    first, new = pieces
    are_alike = all(len(shape_of(each)) == 4 and dtype_of(each) == dtype_of(joined) for each in pieces)
    results = [each.position for each in traced.outputs if isinstance(each, Output) and each.is_result]
    if first is not cached or new is cached or not are_alike or results.count(leaf.position) > 1:
        return None
    kept = _kept_length(joined, strides, leaf.view)
    return None if kept is None else _Append(field, cached, new, joined, kept)


@collecting_rarely()
def appending_trace(traced: Trace, fields: Sequence[Field], inputs: int, counts: bool) -> AppendingTrace | None:
    """None if nothing is appended. With `counts`, `arange` is read from the last input, and so needs no planning."""
    placeholders = {node.meta["position"]: node for node in traced.graph.find_nodes(op="placeholder")}
    returned = {leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and not leaf.is_result}
    holders = Counter(field.before for field in fields)
    alike: dict[Hashable, list[_Append]] = defaultdict(list)
    for field in fields:
        is_alone = field.before in placeholders and field.before not in returned and holders[field.before] == 1
        if is_alone and (each := _append_to(traced, field, placeholders[field.before])):
            alike[shape_of(each.cached), shape_of(each.joined), dtype_of(each.joined), each.kept].append(each)
    if not alike:
        return None
    leaders = {each.field.before: members[0].field.before for members in alike.values() for each in members}
    sources = [at for at in range(inputs) if leaders.get(at, at) == at]
    positions = {at: sources.index(leaders.get(at, at)) for at in range(inputs)}
    positions |= {at: at - inputs + len(sources) + 1 for at in placeholders if at >= inputs}
    rewriter = _Rewriter(positions, len(sources))
    groups = list(map(rewriter.add_group, alike.values()))
    graph, results = rewriter.rewrite(traced.graph, counts)

    def moved(leaf: object) -> object:
        if not isinstance(leaf, Output):
            return leaf
        position = results.get(leaf.position) if leaf.is_result else positions[leaf.position]
        return None if position is None else leaf._replace(position=position)

    guard = _guard_for(traced.guard, positions, {at for at, leader in leaders.items() if at != leader})
    trace = dataclasses.replace(traced, graph=graph, guard=guard, outputs=list(map(moved, traced.outputs)))
    return AppendingTrace(trace, groups, sources, rewriter.counts)


def _guard_for(guard: ShapeGuard, positions: Mapping[int, int], followers: set[int]) -> ShapeGuard:
    """A group's tensors have one shape, so the first stands for all."""

    def moved(place: Place) -> Place:
        return positions[place[0]], place[1]

    ties = {name for name, (at, _) in guard.symbols.items() if at in followers and ShapeGuard.is_tie(name)}
    return ShapeGuard(
        symbols={name: moved(place) for name, place in guard.symbols.items() if name not in ties},
        fixed={moved(place): size for place, size in guard.fixed.items()},
        conditions=tuple(each for each in guard.conditions if ties.isdisjoint(map(str, each.free_symbols))),
    )


class _Rewriter:
    def __init__(self, positions: Mapping[int, int], last_input: int) -> None:
        self.counts: list[Size] = []
        self._graph, self._positions = Graph(), positions
        self._numbers = self._input(last_input, (sympy.Symbol(NUMBERS, integer=True, positive=True),), torch.int64)
        self._appends: dict[Node, tuple[_Append, Node, int]] = {}  # by its result, with its group's input and its index

    def _input(self, position: int, shape: Sizes, dtype: torch.dtype) -> Node:
        node = self._graph.placeholder(f"input{position}")
        node.meta.update(spec=Spec(shape, dtype), position=position, level=Level.RUNTIME, module="", operators=())
        return node

    def add_group(self, members: Sequence[_Append]) -> Group:
        leader = members[0]
        position, shape = self._positions[leader.field.before], shape_of(leader.joined)
        whole = self._input(position, (len(members), *shape), dtype_of(leader.joined))
        self._appends |= {each.joined: (each, whole, index) for index, each in enumerate(members)}
        return Group([each.field for each in members], position, shape[2], leader.kept)

    def _like(self, node: Node, target: object, *args: object) -> Node:
        return add_node(self._graph, target, args, spec_of(node), node.meta)

    def rewrite(self, original: Graph, counts: bool) -> tuple[Graph, dict[int, int]]:
        """Also gives the new index of each result that remains."""
        graph, copies = self._graph, dict[Node, Node]()
        cached = {append.cached for append, _, _ in self._appends.values()}
        for node in original.nodes:
            if node in self._appends:
                append, whole, index = self._appends[node]
                part = self._like(node, aten.select.int, whole, 0, index)
                copies[node] = self._like(node, writes.append, part, copies[append.new])
                copies[node].meta["has_effect"] = True
            elif counts and node.target is aten.arange.default and dtype_of(node) == torch.int64:
                self.counts += shape_of(node)
                copies[node] = self._like(node, aten.slice.Tensor, self._numbers, 0, 0, *shape_of(node))
            elif node.op != "output" and node not in cached:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op == "placeholder":
                    copies[node].meta["position"] = self._positions[node.meta["position"]]
        kept = {at: each for at, each in enumerate(results_of(original)) if each[0] not in self._appends}
        graph.output([(copies[node], strides) for node, strides in kept.values()])
        return graph, {old: new for new, old in enumerate(kept)}

"""Turns the trace of a call that concatenates onto a cache into one that writes only the new positions."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from ..._capture.symbols import Place, ShapeGuard
from ..._capture.trace import Output, Trace
from ..._ir import writes
from ..._ir.graph import Level, Size, Spec, add_node, arguments, dtype_of, results_of, shape_of, spec_of
from ..._runtime.views import Shape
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


def _concatenation(traced: Trace, placeholder: Node, leaf: object) -> tuple[Node, Size] | None:
    """If the leaf is the placeholder with more positions, or the end of that: the node, and the leaf's length."""
    if not isinstance(leaf, Output) or not leaf.is_result or len(placeholder.users) != 1:
        return None
    node, strides = results_of(traced.graph)[leaf.position]
    if node.target is not aten.cat.default or node not in placeholder.users or len(shape_of(placeholder)) != 4:
        return None
    (first, *rest), axis = arguments(node)[0], (*node.args, 0)[1]
    is_append = first is placeholder and len(rest) == 1 and rest[0] is not first and axis in (2, -2)
    readers = sum(
        isinstance(each, Output) and each.is_result and each.position == leaf.position for each in traced.outputs
    )
    if not is_append or readers > 1 or {dtype_of(first), dtype_of(rest[0])} != {dtype_of(node)}:
        return None
    shape, view = shape_of(node), leaf.view
    if len(shape_of(rest[0])) != 4:
        return None
    if view is None:
        return node, shape[2]
    is_end = view.strides == strides and sympy.expand(view.offset - (shape[2] - view.shape[2]) * strides[2]) == 0
    return (node, view.shape[2]) if is_end and (*view.shape[:2], view.shape[3]) == (*shape[:2], shape[3]) else None


def appending_trace(traced: Trace, fields: Sequence[Field], inputs: int, counts: bool) -> AppendingTrace | None:
    """None if nothing is appended. With `counts`, `arange` is read from the last input, and so needs no planning."""
    placeholders = {node.meta["position"]: node for node in traced.graph.find_nodes(op="placeholder")}
    returned = {leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and not leaf.is_result}
    alike: dict[Hashable, list[tuple[Field, Node, Size]]] = defaultdict(list)
    for field in fields:
        placeholder = None if field.before in returned else placeholders.get(field.before)
        if placeholder and (found := _concatenation(traced, placeholder, traced.outputs[field.after])):
            node, kept = found
            alike[shape_of(placeholder), shape_of(node), dtype_of(node), kept].append((field, node, kept))
    if not alike:
        return None
    leaders = {field.before: members[0][0].before for members in alike.values() for field, _, _ in members}
    sources = [at for at in range(inputs) if leaders.get(at, at) == at]
    positions = {at: sources.index(leaders.get(at, at)) for at in range(inputs)}
    positions |= {at: at - inputs + len(sources) + 1 for at in placeholders if at >= inputs}
    groups, rewriter = [], _Rewriter(positions, len(sources))
    for members in alike.values():
        field, node, kept = members[0]
        groups.append(Group([each for each, _, _ in members], positions[field.before], shape_of(node)[2], kept))
        rewriter.add_group([each for _, each, _ in members], positions[field.before])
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
        self._places: dict[Node, tuple[Node, int]] = {}  # of each concatenation: its group's input, and its index

    def _input(self, position: int, shape: Shape, dtype: torch.dtype) -> Node:
        node = self._graph.placeholder(f"input{position}")
        node.meta.update(spec=Spec(shape, dtype), position=position, level=Level.RUNTIME, module="", operators=())
        return node

    def add_group(self, concatenations: Sequence[Node], position: int) -> None:
        first = concatenations[0]
        whole = self._input(position, (len(concatenations), *shape_of(first)), dtype_of(first))
        self._places |= {node: (whole, index) for index, node in enumerate(concatenations)}

    def rewrite(self, original: Graph, counts: bool) -> tuple[Graph, dict[int, int]]:
        """Also gives the new index of each result that remains."""
        graph, copies = self._graph, dict[Node, Node]()
        for node in original.nodes:
            if node in self._places:
                part = add_node(
                    graph, aten.select.int, (self._places[node][0], 0, self._places[node][1]), spec_of(node), node.meta
                )
                new = copies[arguments(node)[0][1]]
                copies[node] = add_node(graph, writes.append, (part, new), spec_of(node), node.meta)
                copies[node].meta["has_effect"] = True
            elif counts and node.target is aten.arange.default and dtype_of(node) == torch.int64:
                self.counts.append(count := shape_of(node)[0])
                copies[node] = add_node(
                    graph, aten.slice.Tensor, (self._numbers, 0, 0, count), spec_of(node), node.meta
                )
            elif node.op == "placeholder":
                if not any(user in self._places and arguments(user)[0][0] is node for user in node.users):
                    copies[node] = graph.node_copy(node)
                    copies[node].meta["position"] = self._positions[node.meta["position"]]
            elif node.op != "output":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        kept = {at: each for at, each in enumerate(results_of(original)) if each[0] not in self._places}
        graph.output([(copies[node], strides) for node, strides in kept.values()])
        return graph, {old: new for new, old in enumerate(kept)}

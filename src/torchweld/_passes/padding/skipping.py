"""Tells each layer which positions to compute. They keep their places, and the others are left unwritten."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from ..._codegen.formula import Formula, apply, select
from ..._ir import compute, gradients, padding
from ..._ir.arguments import AttentionArgs, MapReduceArgs
from ..._ir.graph import Level, Size, dtype_of, level_of, nodes_of, shape_of, with_ancestors
from ..._settings import Settings
from ..choices import choice_of
from ..lowering.builder import Builder
from .filters import Filter, gates_of
from .needs import Need, Needs

_NAME = "find padding"
_TOO_LARGE = 1e9  # from which eager might overflow in the padding, and pass NaN on to the other positions
_FLOAT32_MAX = torch.finfo(torch.float32).max


def skip_padding(graph: Graph, settings: Settings) -> None:
    layers = nodes_of(graph, compute.linear)
    counts_clips = any(choice_of(layer).scaling == "static" for layer in layers)
    if (
        settings.engine == "aten"
        or counts_clips
        or not nodes_of(graph, compute.attention)
        or nodes_of(graph, gradients.pause)
    ):
        return
    needs = Needs(graph)
    if any(layer in needs.partial for layer in layers):
        _Skipper(graph, needs).rewrite()


def mark_backward(graph: Graph) -> None:
    """A training step computes its padding. But the gradient there is zero, which its products find at run time."""
    pauses = nodes_of(graph, gradients.pause)
    for layer in nodes_of(graph, compute.linear) if pauses else ():
        if layer > pauses[0]:
            layer.update_kwarg("in_backward", True)


class _Skipper:
    def __init__(self, graph: Graph, needs: Needs) -> None:
        self._graph, self._needs = graph, needs
        self._placed: set[Node] = set()  # before the node in hand
        self._positions: dict[tuple[Filter, Size], Node] = {}
        self._lives: dict[tuple[frozenset[Filter], Size, Size], Node] = {}
        self._runs: dict[Node, Node] = {}
        self._checked: set[Node] = set()

    def rewrite(self) -> None:
        partial = self._needs.partial
        for node in list(self._graph.nodes):
            self._placed.add(node)
            demands = self._needs.demands[node]
            reads_in_part = any(source in partial for source, _ in demands)
            if node.op != "call_function" or not (node in partial or reads_in_part):
                continue
            with self._graph.inserting_before(node):
                self._skip(Builder(self._graph, node, _NAME), node, partial.get(node))

    def _skip(self, b: Builder, node: Node, need: Need | None) -> None:
        demands, partial = self._needs.demands[node], self._needs.partial
        if node.target is compute.attention:
            args = AttentionArgs(node)
            if need:
                args.queries = self._runs_of(b, node, need)
            if need and args.mask and args.fill is not None:
                self._check_rows(b, args.mask)
            if args.key in partial or args.value in partial:
                keys = next(each for source, each in demands[bool(need) :] if source is args.key)
                assert keys
                args.keys = self._runs_of(b, args.key, keys)
            else:
                demands = demands[: bool(need)]
        elif node.target is compute.linear and need and need.axes == (0, 1) and len(shape_of(node)) == 3:
            node.update_kwarg("runs", self._runs_of(b, node, need))
        elif node.target is compute.map_reduce and need:
            node.update_kwarg("live", self._live_like(b, node, need))
        elif node.target is compute.map_reduce:
            self._guard_gates(node)
        is_formula = node.target in (compute.map_reduce, compute.linear)
        for source, demand in demands:
            reason = demand or (need if is_formula else None)  # an operand may be broadcast over the positions
            if reason and reason.leaks_nan and source not in partial:
                self._check(b, source)

    def _guard_gates(self, node: Node) -> None:
        """Zero times what lies at a skipped position need not be zero."""
        args = MapReduceArgs(node)
        while gates := [
            gate
            for at, found in gates_of(node, self._needs.early).items()
            for gate in found
            if args.operands[at] in self._needs.partial and gate.guarded is not gate.term and not _is_guarded(gate.term)
        ]:
            args.formula = args.formula.substitute({}, {gates[0].term: gates[0].guarded})

    def _check(self, b: Builder, source: Node) -> None:
        """Sends the call to eager if what the skipping starts from holds NaN or a huge value."""

        def largest(x: Formula) -> Formula:
            return apply("amax", apply("finite", x * (_FLOAT32_MAX / _TOO_LARGE)))

        if level_of(source) is not Level.CONSTANT and dtype_of(source).is_floating_point and shape_of(source):
            self._add_check(b, source, largest)

    def _check_rows(self, b: Builder, mask: Node) -> None:
        """A plain softmax gives NaN for a query that sees no key, which eager would pass on from the padding."""
        self._add_check(b, mask, lambda each: apply("finite", apply("amax", each)))

    def _add_check(self, b: Builder, source: Node, of_row: Callable[[Formula], Formula]) -> None:
        if source not in self._checked:
            self._checked.add(source)
            check = b.map(of_row, source, dtype=torch.float32, axes=(len(shape_of(source)) - 1,), collapse=True)
            check.meta.update(has_effect=True, level=Level.RUNTIME)

    def _live(self, b: Builder, node: Node, need: Need) -> Node:
        """As (batch, position). A hole between needed positions counts as live, so each sequence has one run."""
        batch, length = (shape_of(node)[axis] for axis in need.axes)
        if (key := (need.filters, batch, length)) not in self._lives:
            found = [self._positions_of(b, each, length) for each in sorted(need.filters, key=repr)]
            live = b.map(lambda *each: functools.reduce(operator.or_, each), *found, dtype=torch.bool)
            closed = b.map(
                _from_first_to_last, live, b.counting(length), dtype=torch.bool, working=torch.int64, axes=(1,)
            )
            self._lives[key] = b.expand(closed, (batch, length))
        return self._lives[key]

    def _positions_of(self, b: Builder, reason: Filter, length: Size) -> Node:
        if (reason, length) not in self._positions:
            self._positions[reason, length] = found = reason.positions(b, length)
            # A pooling's mask is made at the graph's end, and is needed here.
            for each in with_ancestors(found, self._placed.__contains__):
                b.captured.prepend(each)
                self._placed.add(each)
        return self._positions[reason, length]

    def _live_like(self, b: Builder, node: Node, need: Need) -> Node:
        """With the node's number of axes."""
        live, shape = self._live(b, node, need), shape_of(node)
        ordered = live if need.axes[0] < need.axes[1] else b.permute(live, (1, 0))
        return b.reshape(ordered, [size if axis in need.axes else 1 for axis, size in enumerate(shape)])

    def _runs_of(self, b: Builder, node: Node, need: Need) -> Node:
        live = self._live(b, node, need)
        if live not in self._runs:
            shape = shape_of(live)[0], padding.RUN_WORDS
            self._runs[live] = b.add(padding.runs_of, live, shape=shape, dtype=torch.int64)
        return self._runs[live]


def _is_guarded(product: Formula) -> bool:
    factor, behind = product.args
    return behind.op == "where" and behind.args[0] is factor.ne(0)


def _from_first_to_last(live: Formula, position: Formula) -> Formula:
    first = apply("amin", select(live.ne(0), position, torch.iinfo(torch.int64).max))
    return (first <= position) & (position <= apply("amax", select(live.ne(0), position, -1)))

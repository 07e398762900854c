"""Joins formulas with one another, and onto the contractions that feed them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._codegen.formula import REDUCTIONS, Formula, operand
from .._codegen.primitives import cost_of
from .._ir import compute
from .._ir.graph import (
    Level,
    Sizes,
    add_node,
    arguments,
    dtype_of,
    erase_unused,
    joined_operators,
    level_of,
    nodes_of,
    replace,
    shape_of,
    sole_user,
    spec_of,
)
from .choices import choice_of

# Past these, a kernel spills its registers and is slow to compile.
_MOST_TERMS = 120
_MOST_OPERANDS = 16
_CHEAP = 8  # instructions that may as well be repeated in each pass over a row


class _MapReduce(NamedTuple):
    formula: Formula
    operands: Sequence[Node]
    shape: Sizes
    axes: tuple[int, ...]
    collapse: bool

    @property
    def tables(self) -> set[int]:
        """The positions of the operands that are looked up."""
        return {term.detail[0] for term in self.formula.terms if term.op == "take"}

    def reads_as_table(self, node: Node) -> bool:
        return any(self.operands[position] is node for position in self.tables)


def _inline(outer: _MapReduce, inner_node: Node, inner: _MapReduce, reserved: int = 0) -> tuple[Formula, list[Node]]:
    """Puts `inner` where `outer` reads `inner_node`. The first `reserved` operands of `inner` keep their places."""
    places: dict[tuple[Node, bool], int] = {}

    def moved(rows: _MapReduce, position: int) -> Formula:
        node = rows.operands[position]
        return operand(places.setdefault((node, position in rows.tables), reserved + len(places)), dtype_of(node))

    body = inner.formula.substitute({at: moved(inner, at) for at in range(reserved, len(inner.operands))})
    terms = {at: body if node is inner_node else moved(outer, at) for at, node in enumerate(outer.operands)}
    return outer.formula.substitute(terms), [node for node, _ in places]


def _fits(formula: Formula, operands: Sequence[Node]) -> bool:
    return len(formula.terms) <= _MOST_TERMS and len(operands) <= _MOST_OPERANDS


def _join_elementwise(outer: _MapReduce, inner: _MapReduce) -> _MapReduce | None:
    return outer if not outer.axes and not inner.axes and inner.shape == outer.shape else None


def _join_around_reduction(outer: _MapReduce, inner: _MapReduce) -> _MapReduce | None:
    """The shape and axes over which both can run as one, if there are any."""
    if inner.axes and outer.axes:
        same = (inner.shape, inner.axes) == (outer.shape, outer.axes)
        return outer if same and inner.collapse else None
    reduction = inner if inner.axes else outer
    collapsed = tuple(1 if axis in reduction.axes else size for axis, size in enumerate(reduction.shape))
    if not reduction.axes or (inner.tables | outer.tables and len(reduction.axes) > 2):
        return None
    if inner.axes:
        if outer.shape == inner.shape:
            return inner._replace(collapse=False)
        return inner if inner.collapse and outer.shape == collapsed else None
    passes = sum(term.op in REDUCTIONS for term in outer.formula.terms) + (not outer.collapse)
    affordable = passes == 1 or cost_of(inner.formula) <= _CHEAP
    return outer if inner.shape == collapsed or (inner.shape == outer.shape and affordable) else None


def _fuse_map_reduce(graph: Graph, join: Callable[[_MapReduce, _MapReduce], _MapReduce | None]) -> None:
    """Each formula takes in those that only it reads. From the end backwards, so that forks which meet again fuse."""

    def absorb(node: Node, source: Node) -> bool:
        if (
            source.target is not compute.map_reduce
            or level_of(source) is not Level.RUNTIME
            or sole_user(source) is not node
        ):
            return False
        outer, inner = _MapReduce(*arguments(node)), _MapReduce(*arguments(source))
        joined = None if outer.reads_as_table(source) else join(outer, inner)
        if joined is None:
            return False
        formula, operands = _inline(outer, source, inner)
        if not _fits(formula, operands):
            return False
        node.args = (formula, operands, *joined[2:])  # type: ignore[assignment]
        node.meta["operators"] = joined_operators([source, node])
        erase_unused(source)
        return True

    changed = True
    while changed:
        changed = False
        for node in reversed(nodes_of(graph, compute.map_reduce)):
            while any(absorb(node, source) for source in node.all_input_nodes):
                changed = True


def repeat_widenings(graph: Graph) -> None:
    """Each reader of a cheap function of one mask computes it anew, so that only the mask is ever stored."""
    for node in reversed(nodes_of(graph, compute.map_reduce)):
        rows = _MapReduce(*arguments(node))
        is_of_a_mask = [dtype_of(source) for source in rows.operands] == [torch.bool] and not rows.axes
        if is_of_a_mask and level_of(node) is Level.RUNTIME and cost_of(rows.formula) <= _CHEAP:
            for user in [user for user in node.users if user.target is compute.map_reduce][1:]:
                with graph.inserting_before(user):
                    user.replace_input_with(node, graph.node_copy(node))


def fuse_elementwise(graph: Graph) -> None:
    _fuse_map_reduce(graph, _join_elementwise)


def fuse_reductions(graph: Graph) -> None:
    _fuse_map_reduce(
        graph, lambda outer, inner: _join_elementwise(outer, inner) or _join_around_reduction(outer, inner)
    )


def fuse_epilogues(graph: Graph) -> None:
    """An elementwise chain runs on a contraction's sums while they are still in the cache."""
    for layer in reversed(nodes_of(graph, *compute.CONTRACTIONS)):
        chain = sole_user(layer)
        if not chain or chain.target is not compute.map_reduce:
            continue
        outer = _MapReduce(*arguments(chain))
        if outer.axes or outer.tables or outer.shape != shape_of(layer):
            continue
        x, weight, bias, epilogue, operands, *rest = arguments(layer)
        formula, operands = _inline(outer, layer, _MapReduce(epilogue, [layer, *operands], outer.shape, (), False), 1)
        with graph.inserting_before(chain):
            fused = add_node(
                graph,
                layer.target,
                (x, weight, bias, formula, operands, *rest),
                spec_of(chain),
                layer.meta,
                layer.kwargs,
            )  # type: ignore[arg-type]
        fused.meta.update(operators=joined_operators([layer, chain]), choice=choice_of(layer))
        replace(chain, fused)

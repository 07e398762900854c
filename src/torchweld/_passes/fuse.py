"""Joins formulas with one another, and onto the contractions that feed them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._codegen.formula import REDUCTIONS, Formula, operand
from .._codegen.primitives import cost_of
from .._ir import compute
from .._ir.arguments import ContractionArgs, MapReduceArgs, tables_of
from .._ir.graph import (
    Level,
    Sizes,
    add_node,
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


class _Domain(NamedTuple):
    """What a formula runs over."""

    shape: Sizes
    axes: tuple[int, ...]
    collapse: bool


def _domain(args: MapReduceArgs) -> _Domain:
    return _Domain(args.shape, args.axes, args.collapse)


def _inline(
    outer: MapReduceArgs, inner: Node, formula: Formula, operands: Sequence[Node], reserved: int = 0
) -> tuple[Formula, list[Node]]:
    """Puts the formula where `outer` reads `inner`. Its first `reserved` operands keep their places."""
    places: dict[tuple[Node, bool], int] = {}

    def moved(node: Node, is_table: bool) -> Formula:
        return operand(places.setdefault((node, is_table), reserved + len(places)), dtype_of(node))

    tables = tables_of(formula)
    body = formula.substitute({at: moved(operands[at], at in tables) for at in range(reserved, len(operands))})
    tables = tables_of(outer.formula)
    terms = {at: body if node is inner else moved(node, at in tables) for at, node in enumerate(outer.operands)}
    return outer.formula.substitute(terms), [node for node, _ in places]


def _fits(formula: Formula, operands: Sequence[Node]) -> bool:
    return len(formula.terms) <= _MOST_TERMS and len(operands) <= _MOST_OPERANDS


def _join_elementwise(outer: MapReduceArgs, inner: MapReduceArgs) -> _Domain | None:
    return _domain(outer) if not outer.axes and not inner.axes and inner.shape == outer.shape else None


def _join_around_reduction(outer: MapReduceArgs, inner: MapReduceArgs) -> _Domain | None:
    """The shape and axes over which both can run as one, if there are any."""
    if inner.axes and outer.axes:
        same = (inner.shape, inner.axes) == (outer.shape, outer.axes)
        return _domain(outer) if same and inner.collapse else None
    reduction = inner if inner.axes else outer
    collapsed = tuple(1 if axis in reduction.axes else size for axis, size in enumerate(reduction.shape))
    has_tables = inner.formula.uses("take") or outer.formula.uses("take")
    if not reduction.axes or (has_tables and len(reduction.axes) > 2):
        return None
    if inner.axes:
        if outer.shape == inner.shape:
            return _domain(inner)._replace(collapse=False)
        return _domain(inner) if inner.collapse and outer.shape == collapsed else None
    passes = sum(term.op in REDUCTIONS for term in outer.formula.terms) + (not outer.collapse)
    affordable = passes == 1 or cost_of(inner.formula) <= _CHEAP
    return _domain(outer) if inner.shape == collapsed or (inner.shape == outer.shape and affordable) else None


def _fuse_map_reduce(graph: Graph, join: Callable[[MapReduceArgs, MapReduceArgs], _Domain | None]) -> None:
    """Each formula takes in those that only it reads. From the end backwards, so that forks which meet again fuse."""

    def absorb(node: Node, source: Node) -> bool:
        if (
            source.target is not compute.map_reduce
            or level_of(source) is not Level.RUNTIME
            or sole_user(source) is not node
        ):
            return False
        outer, inner = MapReduceArgs(node), MapReduceArgs(source)
        is_table = any(outer.operands[at] is source for at in tables_of(outer.formula))
        joined = None if is_table else join(outer, inner)
        if joined is None:
            return False
        formula, operands = _inline(outer, source, inner.formula, inner.operands)
        if not _fits(formula, operands):
            return False
        node.args = (formula, operands, *joined)  # type: ignore[assignment]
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
        args = MapReduceArgs(node)
        is_of_a_mask = [dtype_of(source) for source in args.operands] == [torch.bool] and not args.axes
        if is_of_a_mask and level_of(node) is Level.RUNTIME and cost_of(args.formula) <= _CHEAP:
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
        outer = MapReduceArgs(chain)
        if outer.axes or outer.formula.uses("take") or outer.shape != shape_of(layer):
            continue
        args = ContractionArgs(layer)
        formula, operands = _inline(outer, layer, args.epilogue, [layer, *args.operands], reserved=1)
        with graph.inserting_before(chain):
            changed = args.replacing(epilogue=formula, operands=operands)
            fused = add_node(graph, layer.target, changed, spec_of(chain), layer.meta, layer.kwargs)
        fused.meta.update(operators=joined_operators([layer, chain]), choice=choice_of(layer))
        replace(chain, fused)

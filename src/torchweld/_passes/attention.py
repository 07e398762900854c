"""Finds attention that a model writes out as two products around a softmax."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._codegen.formula import Formula, operand
from .._ir import compute, movement
from .._ir.arguments import ContractionArgs, MapReduceArgs, ViewArgs
from .._ir.graph import Sizes, dtype_of, erase_unused, nodes_of, number_of, replace, shape_of, sole_user
from .lowering.builder import Builder, broadcast_shape
from .lowering.reductions import softmax_of

_F32 = torch.float32


class _Scores(NamedTuple):
    """A product times a number, which the `steps` then take to the softmax."""

    product: Node
    scale: float
    steps: tuple[Node, ...] = ()
    scalings: tuple[tuple[Node, Node], ...] = ()  # the steps that may as well scale the queries, with their sources


def find_attention(graph: Graph) -> None:
    for second in nodes_of(graph, compute.matmul):
        weights = _before_regrouping(ContractionArgs(second).x)
        if _is_softmax(weights) and dtype_of(second) == _F32:
            source = MapReduceArgs(weights).operands[0]
            hiding = _hiding(source)
            if scores := _scores(hiding.source if hiding else source):
                with graph.inserting_before(second):
                    _rewrite(Builder(graph, second, "attention"), weights, scores, hiding)


def _regroups(node: Node) -> bool:
    """Whether it is a view that changes only the axes of the batch."""
    is_view = node.target is movement.reshape and sole_user(node) is not None
    return is_view and shape_of(node)[-2:] == shape_of(ViewArgs(node).x)[-2:]


def _before_regrouping(node: Node) -> Node:
    return ViewArgs(node).x if _regroups(node) else node


def _is_softmax(node: Node) -> bool:
    args = MapReduceArgs(node)
    is_formula = node.target is compute.map_reduce and args.formula is softmax_of(operand(0, _F32))
    return is_formula and sole_user(node) is not None and len(args.shape) > 2 and args.axes == (len(args.shape) - 1,)


def _is_elementwise(node: Node) -> bool:
    args = MapReduceArgs(node)
    return node.target is compute.map_reduce and not args.axes and dtype_of(node) == _F32 and bool(sole_user(node))


class _Hiding(NamedTuple):
    """`masked_fill`, or a `where` with a number on one side."""

    node: Node
    source: Node
    fill: float


def _hiding(node: Node) -> _Hiding | None:
    args = MapReduceArgs(node)
    if not _is_elementwise(node) or args.formula.op != "where":
        return None
    condition, *sides = args.formula.args
    for kept, other in (sides, sides[::-1]):
        if kept.op == other.op == "operand" and kept not in condition.terms:
            source, fill = args.operands[kept.detail], number_of(args.operands[other.detail])
            if fill is not None and fill < 0 and shape_of(source) == shape_of(node):
                return _Hiding(node, source, fill)
    return None


def _slope(term: Formula, x: Formula) -> float | None:
    """If the term is `x` times a number, plus what does not depend on `x`."""
    readers = [each for each in term.args if x in each.terms]
    if term is x or len(readers) != 1 or (inner := _slope(readers[0], x)) is None:
        return 1.0 if term is x else None
    is_first = term.args[0] is readers[0]
    if term.op in ("add", "sub"):
        return inner if is_first or term.op == "add" else -inner
    other = term.args[is_first] if term.op == "mul" or (term.op == "div" and is_first) else None
    if other is None or other.op != "constant" or not 1e-6 < abs(other.detail) < 1e6:
        return None
    return inner * other.detail if term.op == "mul" else inner / other.detail


def _scales_rows(args: MapReduceArgs, at: int) -> bool:
    """Whether it multiplies or divides this operand by a tensor that is the same for all keys."""
    if len(args.operands) != 2 or shape_of(args.operands[at]) != args.shape:
        return False
    x, factor = operand(at, _F32), operand(1 - at, _F32)
    return args.formula in (x * factor, factor * x, x / factor) and shape_of(args.operands[1 - at])[-1:] in ((), (1,))


def _scores(node: Node) -> _Scores | None:
    if node.target is compute.matmul:
        return _Scores(node, 1.0) if sole_user(node) and dtype_of(node) == _F32 else None
    if _regroups(node):
        inner = _scores(ViewArgs(node).x)
        return inner and inner._replace(steps=(*inner.steps, node))
    args = MapReduceArgs(node)
    for at, source in enumerate(args.operands) if _is_elementwise(node) else ():
        slope = _slope(args.formula, operand(at, _F32)) if shape_of(source) == shape_of(node) else None
        if slope and (inner := _scores(source)):
            return inner._replace(scale=inner.scale * slope, steps=(*inner.steps, node))
        if _scales_rows(args, at) and (inner := _scores(source)) and all(map(_only_scales, inner.steps)):
            return inner._replace(steps=(*inner.steps, node), scalings=(*inner.scalings, (node, source)))
    return None


def _without(b: Builder, node: Node, source: Node, stand_in: Node | None) -> Node:
    """The node's formula with `stand_in`, or else zero, for one operand. It has no more axes than the rest need."""
    args = MapReduceArgs(node)
    operands = [(stand_in or b.scalar(0, _F32)) if each is source else each for each in args.operands]
    return b.map_reduce(args.formula, operands, broadcast_shape([shape_of(each) for each in operands]))


def _only_scales(step: Node) -> bool:
    args = MapReduceArgs(step)
    return step.target is movement.reshape or (
        args.formula.op in ("mul", "div") and not args.formula.uses("add", "sub")
    )


def _bias(b: Builder, scores: _Scores) -> Node | None:
    """What the steps make of a product of zeros."""
    bias = None
    for source, step in zip((scores.product, *scores.steps), scores.steps):
        if step.target is movement.reshape:
            bias = bias and b.reshape(_widened(b, bias, shape_of(source)), shape_of(step))
        elif bias or not _only_scales(step):
            bias = _without(b, step, source, bias)
    return bias


def _widened(b: Builder, x: Node, shape: Sizes) -> Node:
    return b.expand(b.reshape(x, (*[1] * (len(shape) - len(shape_of(x))), *shape_of(x))), shape)


def _rewrite(b: Builder, weights: Node, scores: _Scores, hiding: _Hiding | None) -> None:
    first, second, shape = ContractionArgs(scores.product), ContractionArgs(b.captured), shape_of(weights)
    leading = _batch_and_heads(shape[:-2], first.x)

    def by_heads(added: Node | None) -> Node | None:
        if added and leading != shape[:-2]:
            return b.reshape(_widened(b, added, shape), (*leading, *shape[-2:]))
        return added and b.reshape(added, (*[1] * (4 - len(shape_of(added))), *shape_of(added)))

    mask, bias = by_heads(_bias(b, scores)), None
    if hiding:  # in one tensor, the kernel could not tell a fill from an equal bias
        mask, bias = by_heads(_without(b, hiding.node, hiding.source, None)), mask
    query, rest = first.x, shape_of(first.x)[1:]
    for step, source in scores.scalings:
        query = _without(b, step, source, b.reshape(query, (*shape_of(step)[:-2], *rest)))
    keys, value = (b.reshape(x, (*leading, *shape_of(x)[1:])) for x in (first.weight, second.weight))
    args = b.reshape(query, (*leading, *rest)), b.permute(keys, (0, 1, 3, 2)), value, mask, scores.scale, False
    attention = b.add(compute.attention, *args, shape=(*leading, *b.result.shape[1:]), dtype=_F32)
    attention.kwargs = {"fill": hiding.fill if hiding else math.nan, "bias": bias}
    erase_unused(keys)
    # A reshape of a reshape would copy.
    reader = sole_user(b.captured)
    last = reader if reader and reader.target is movement.reshape else b.captured
    replace(last, b.reshape(attention, shape_of(last)))


def _batch_and_heads(leading: Sizes, query: Node) -> Sizes:
    if len(leading) > 1:
        return math.prod(leading[:-1]), leading[-1]
    source = ViewArgs(query).x if query.target is movement.reshape else query
    return shape_of(source)[:2] if shape_of(source)[2:] == shape_of(query)[1:] else (*leading, 1)

"""Linear layers that read the same input, such as attention's query, key and value, become one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Graph, Node

from .._ir import compute, movement
from .._ir.arguments import ContractionArgs
from .._ir.graph import dtype_of, is_constant, joined_operators, nodes_of, replace, shape_of
from .choices import choice_of
from .lowering.builder import Builder


def merge_linears(graph: Graph) -> None:
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for layer in nodes_of(graph, compute.linear):
        args, choice = ContractionArgs(layer), choice_of(layer)
        if is_constant(args.weight) and is_constant(args.bias) and not args.operands and not args.has_experts:
            siblings[args.x, args.epilogue, dtype_of(args.weight), choice.precision, choice.scaling].append(layer)
    for layers in siblings.values():
        if len(layers) > 1:
            _merge(graph, layers)


def _merge(graph: Graph, layers: list[Node]) -> None:
    first, args = layers[0], ContractionArgs(layers[0])
    weights = [ContractionArgs(layer).weight for layer in layers]
    biases = [ContractionArgs(layer).bias for layer in layers]
    widths, dtype = [shape_of(layer)[-1] for layer in layers], dtype_of(args.weight)
    with graph.inserting_before(first):
        b = Builder(graph, first)
        weight = b.add(movement.concat, weights, 0, shape=(sum(widths), shape_of(args.weight)[1]), dtype=dtype)
        weight.meta["is_merged"], bias = True, None
        if any(biases):
            kind = dtype_of(next(filter(None, biases)))
            filled = [each or b.expand(b.scalar(0, kind), (width,)) for each, width in zip(biases, widths)]
            bias = b.add(movement.concat, filled, 0, shape=(sum(widths),), dtype=kind)
        shape = (*shape_of(first)[:-1], sum(widths))
        merged = b.add(compute.linear, *args.replacing(weight=weight, bias=bias), shape=shape, dtype=dtype_of(first))
        merged.kwargs = first.kwargs
        parts = [b.narrow(merged, len(shape) - 1, sum(widths[:i]), width) for i, width in enumerate(widths)]
    merged.meta["operators"] = (*joined_operators(layers), f"{len(layers)} merged")
    merged.meta["captured"] = tuple(each for layer in layers for each in layer.meta["captured"])
    merged.meta["choice"] = choice_of(first)
    for layer, part in zip(layers, parts):
        replace(layer, part)

"""Names each layer by its module path, and finds the precision that the settings give it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._codegen.dots import has_bf16_dot
from .._ir import compute, stored
from .._ir.arguments import ContractionArgs, ConvArgs
from .._ir.graph import Level, add_node, is_constant, level_of, nodes_of, shape_of, with_ancestors
from .._ir.routing import top_places
from .._quant.observers import Observations
from .._quant.recipe import INT4, Layer
from .._settings import Settings
from .roundings import stored_pieces

GROUPED = "grouped"  # the scaling in which each group of weights, and of inputs, has a scale
LAYERS = (*compute.CONTRACTIONS, compute.attention)


class Choice(NamedTuple):
    precision: str = "fp32"
    scaling: str = ""
    seen: Layer | None = None  # by calibration


def choice_of(node: Node) -> Choice:
    return node.meta.get("choice", Choice())


def groups_of(layer: Node) -> int:
    return ConvArgs(layer).geometry.groups if layer.target is compute.conv else 1


def has_constant_weights(layer: Node) -> bool:
    args = ContractionArgs(layer)
    return is_constant(args.weight) and is_constant(args.bias) and level_of(args.x) is Level.RUNTIME


def is_head(layer: Node) -> bool:
    """Whether no later layer can even out its errors. In a language model, 4 bits cost most there."""
    pending, seen = list(layer.users), set(layer.users)
    while pending:
        node = pending.pop()
        if node.target in LAYERS:
            return False
        pending += node.users.keys() - seen
        seen.update(node.users)
    return True


def _routers(graph: Graph) -> set[Node]:
    """The layers whose scores choose experts. They are small, and a changed choice changes much."""
    chains = (with_ancestors(node, lambda each: each.target in LAYERS) for node in nodes_of(graph, top_places))
    return {source for chain in chains for node in chain for source in node.all_input_nodes}


def _named_layers(graph: Graph, settings: Settings) -> dict[str, Node]:
    """A module's second product or convolution is "path#2", and so on."""
    layers, counts, routers = {}, Counter[str](), _routers(graph)
    for layer in nodes_of(graph, compute.linear, compute.conv):
        if has_constant_weights(layer) and layer not in routers:
            path = ".".join(filter(None, (settings.module_path, layer.meta["module"])))
            counts[path] += 1
            layers[path if counts[path] == 1 else f"{path}#{counts[path]}"] = layer
    return layers


def _choose(path: str, layer: Node, settings: Settings) -> Choice:
    shape, is_linear = shape_of(ContractionArgs(layer).weight), layer.target is compute.linear
    weight, has_experts = ContractionArgs(layer).weight, ContractionArgs(layer).has_experts
    if is_linear and (pieces := stored_pieces(weight, stored.grouped_weight)):
        return Choice(pieces[0].format, GROUPED)
    if is_linear and settings.recipe is None and stored_pieces(weight, stored.scaled_weight):
        return Choice("int8", "per_token")
    if settings.recipe is not None:
        seen = settings.recipe._layers.get(path)
        if seen is None or seen.weight_shape != shape or len(seen.low) != shape[1] * groups_of(layer):
            return Choice()
        if seen.precision == "int4" and is_linear:
            return Choice("int4", GROUPED, seen)
        if seen.precision in ("int4", "int8"):  # no convolution has fewer than 8 bits
            # A head that is tied to a table is rounded as that is, so that a file holds the two as one.
            is_grouped = has_experts or weight.meta.get("is_rounded_table")
            return Choice("int8", "static" if not is_linear else GROUPED if is_grouped else seen.scaling, seen)
        return Choice(seen.precision, "", seen)
    if settings.dtype == INT4 and is_linear:
        return Choice("int8" if is_head(layer) else "int4", GROUPED)
    if settings.dtype == torch.int8 and is_linear:
        return Choice("int8", "per_token" if settings.uses_onednn and not has_experts else GROUPED)
    return Choice("bf16") if settings.dtype == torch.bfloat16 else Choice()


def choose_precisions(graph: Graph, settings: Settings) -> None:
    """While calibrating, every layer's input goes to an observer instead."""
    # Weights that change at each step are rounded at each step, which pays only with the dot instruction.
    if settings.dtype == torch.bfloat16 and settings.isa and has_bf16_dot(settings.isa):
        for layer in nodes_of(graph, compute.linear, compute.conv):
            if not is_constant(ContractionArgs(layer).weight) and settings.observations is None:
                layer.meta["choice"] = Choice("bf16")
    layers = _named_layers(graph, settings)
    if settings.observations is not None:
        return _observe(graph, layers, settings.observations)
    for path, layer in layers.items():
        layer.meta["choice"] = _choose(path, layer, settings)


def _products(layer: Node) -> float:
    """For each row or pixel of the input. A mixture's count as if all its experts ran."""
    is_strided = layer.target is compute.conv and not ConvArgs(layer).geometry.transposed
    stride = ConvArgs(layer).geometry.stride if is_strided else ()
    return math.prod(shape_of(ContractionArgs(layer).weight)) / math.prod(stride)


def _depths(graph: Graph) -> dict[Node, int]:
    """How many layers lie on the longest way to each value."""
    counts: dict[Node, int] = {}
    for node in graph.nodes:
        counts[node] = max(map(counts.__getitem__, node.all_input_nodes), default=0) + (node.target in LAYERS)
    return counts


def _observe(graph: Graph, layers: dict[str, Node], observations: Observations) -> None:
    def add(layer: Node, observer: Callable[..., None], *args: object) -> None:
        with graph.inserting_before(layer):
            add_node(graph, observer, args, None, layer.meta).meta.update(has_effect=True, reason="calibration")

    readers: dict[Node, dict[str, Node]] = defaultdict(dict)
    depths = _depths(graph)
    for path, layer in layers.items():
        args, is_linear = ContractionArgs(layer), layer.target is compute.linear
        observations.products[path] = _products(layer)
        if not is_linear and groups_of(layer) == depths[args.x] == 1:
            observations.after_stem.add(path)
        add(layer, observations.observe, args.x, path, shape_of(args.weight), is_linear, is_head(layer))
        if is_linear and (observations.wants_rows or (observations.wants_moments and not is_head(layer))):
            readers[args.x][path] = layer
    for x, sharing in readers.items():
        if observations.wants_rows:
            add(max(sharing.values()), observations.add_rows, x, tuple(sharing))
            continue
        weights = [ContractionArgs(layer).weight for layer in sharing.values()]
        add(max(sharing.values()), observations.add_moments, x, tuple(sharing), weights)

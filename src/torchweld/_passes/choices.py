"""Names each layer by its module path, and finds the precision that the settings give it."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._codegen.dots import has_bf16_dot
from .._ir import compute
from .._ir.arguments import ContractionArgs, ConvArgs
from .._ir.graph import Level, add_node, is_constant, level_of, nodes_of, shape_of
from .._quant.recipe import Layer
from .._settings import Settings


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


def _named_layers(graph: Graph, settings: Settings) -> dict[str, Node]:
    """A module's second product or convolution is "path#2", and so on."""
    layers, counts = {}, Counter[str]()
    for layer in nodes_of(graph, compute.linear, compute.conv):
        if has_constant_weights(layer):
            path = ".".join(filter(None, (settings.module_path, layer.meta["module"])))
            counts[path] += 1
            layers[path if counts[path] == 1 else f"{path}#{counts[path]}"] = layer
    return layers


def _choose(path: str, layer: Node, settings: Settings) -> Choice:
    shape, is_linear = shape_of(ContractionArgs(layer).weight), layer.target is compute.linear
    if settings.recipe is not None:
        seen = settings.recipe._layers.get(path)
        if seen is None or seen.weight_shape != shape or len(seen.low) != shape[1] * groups_of(layer):
            return Choice()
        return Choice(
            seen.precision, (seen.scaling if is_linear else "static") if seen.precision == "int8" else "", seen
        )
    if settings.dtype == torch.int8 and is_linear:
        return Choice("int8", "per_token")
    return Choice("bf16") if settings.dtype == torch.bfloat16 else Choice()


def choose_precisions(graph: Graph, settings: Settings) -> None:
    """While calibrating, every layer's input goes to an observer instead."""
    # Weights that change at each step are rounded at each step, which pays only with the dot instruction.
    if settings.dtype == torch.bfloat16 and settings.isa and has_bf16_dot(settings.isa):
        for layer in nodes_of(graph, compute.linear, compute.conv):
            if not is_constant(ContractionArgs(layer).weight) and settings.observations is None:
                layer.meta["choice"] = Choice("bf16")
    for path, layer in _named_layers(graph, settings).items():
        if settings.observations is None:
            layer.meta["choice"] = _choose(path, layer, settings)
            continue
        args = ContractionArgs(layer)
        with graph.inserting_before(layer):
            observed = (args.x, path, shape_of(args.weight), layer.target is compute.linear)
            observer = add_node(graph, settings.observations.observe, observed, None, layer.meta)
        observer.meta.update(has_effect=True, reason="calibration")

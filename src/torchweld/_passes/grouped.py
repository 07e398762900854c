"""Rounds the weights of linear layers in groups. Their kernel rounds the inputs likewise, as they come."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .._codegen.formats import FORMATS
from .._ir import compute
from .._ir.arguments import ContractionArgs
from .._ir.graph import nodes_of, shape_of
from .._quant import rounding
from .._quant.recipe import Layer
from .._settings import Settings
from .choices import GROUPED, choice_of
from .lowering.builder import Builder

_LEAST_IMPORTANCE = 1e-3  # of the mean. A channel that was quiet during calibration may not stay so.


def round_in_groups(graph: Graph, settings: Settings) -> None:
    for layer in nodes_of(graph, compute.linear):
        precision, scaling, seen = choice_of(layer)
        if scaling != GROUPED:
            continue
        args, format, b = ContractionArgs(layer), FORMATS[precision], Builder(graph, layer, f"to {precision}")
        rows, depth = shape_of(args.weight)
        with graph.inserting_before(layer):
            importance = _importance(b, seen) if seen and format.has_zero_points else None
            shape, how = (rows, format.row_lanes(depth)), (format, importance, settings.isa)
            if importance and seen and seen.rounded:
                known = b.literal(seen.rounded.rows), seen.rounded.checksum
                args.weight = b.add(rounding.recalled, args.weight, *how, *known, shape=shape, dtype=torch.int32)
            else:
                args.weight = b.add(rounding.searched, args.weight, *how, shape=shape, dtype=torch.int32)
        args.format = format


def _importance(b: Builder, seen: Layer) -> Node:
    """About each input channel's mean square, if its range spans eight deviations."""
    low, high, mean = (
        torch.tensor(each, dtype=torch.float64, device="cpu") for each in (seen.low, seen.high, seen.mean)
    )
    squares = mean.square() + ((high - low) / 8).square()
    shares = (squares / squares.mean()).nan_to_num(1).clamp(min=_LEAST_IMPORTANCE).float()
    return b.literal(shares)

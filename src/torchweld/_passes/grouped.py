"""Rounds the weights of linear layers in groups. Their kernel rounds the inputs likewise, as they come."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .._codegen.formats import FORMATS, WeightFormat
from .._ir import compute, stored
from .._ir.arguments import ContractionArgs
from .._ir.graph import nodes_of, shape_of
from .._quant import rounding
from .._quant.recipe import Layer
from .._settings import Settings
from .choices import GROUPED, choice_of
from .lowering.builder import Builder
from .roundings import note_rounding, stored_pieces

_LEAST_IMPORTANCE = 1e-3  # of the mean. A channel that was quiet during calibration may not stay so.


def round_in_groups(graph: Graph, settings: Settings) -> None:
    for layer in nodes_of(graph, compute.linear):
        precision, scaling, seen = choice_of(layer)
        if scaling != GROUPED:
            continue
        args, format, b = ContractionArgs(layer), FORMATS[precision], Builder(graph, layer, f"to {precision}")
        weight, pieces = args.weight, stored_pieces(args.weight, stored.grouped_weight)
        with graph.inserting_before(layer):
            args.weight = pieces[0].values if pieces else _rows(b, weight, format, seen, settings)
        args.format = format
        note_rounding(layer, weight, stored.grouped_weight, args.weight, format.name, shape_of(weight)[1])


def _rows(b: Builder, weight: Node, format: WeightFormat, seen: Layer | None, settings: Settings) -> Node:
    rows, depth = shape_of(weight)
    importance = _importance(b, seen) if seen and format.has_zero_points else None
    shape, how = (rows, format.row_lanes(depth)), (format, importance, settings.isa)
    if importance and seen and seen.rounded:
        known = b.literal(seen.rounded.rows), seen.rounded.checksum
        return b.add(rounding.recalled, weight, *how, *known, shape=shape, dtype=torch.int32)
    return b.add(rounding.searched, weight, *how, shape=shape, dtype=torch.int32)


def _importance(b: Builder, seen: Layer) -> Node:
    """About each input channel's mean square, if its range spans eight deviations."""
    low, high, mean = (
        torch.tensor(each, dtype=torch.float64, device="cpu") for each in (seen.low, seen.high, seen.mean)
    )
    squares = mean.square() + ((high - low) / 8).square()
    shares = (squares / squares.mean()).nan_to_num(1).clamp(min=_LEAST_IMPORTANCE).float()
    return b.literal(shares)

"""The constants of an int8 layer that has one scale for each output channel. `_quant/scales.py` has the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from .._codegen.dots import int8_dot
from .._ir import compute
from .._ir.arguments import ContractionArgs, ConvArgs, StoredArgs
from .._ir.graph import shape_of
from .._ir.stored import scaled_weight
from .._quant import scales
from .._quant.correlations import compensated_weight
from .._quant.recipe import Layer
from .._settings import Settings
from .choices import choice_of, groups_of
from .lowering.builder import Builder
from .roundings import joined, note_rounding, stored_pieces


class Int8Weight(NamedTuple):
    values: Node
    units: Node  # what a unit of each output's sum stands for
    offsets: Node | None  # added to the bias


def _vector(b: Builder, like: Node, function: Callable[..., torch.Tensor], *args: object) -> Node:
    return b.add(function, *args, shape=shape_of(like)[:1], dtype=torch.float32)


def _deviation(b: Builder, seen: Layer) -> Node:
    return b.literal(torch.tensor(seen.deviation, dtype=torch.float32, device="cpu"))


def input_steps(b: Builder, layers: Sequence[Node], reach: torch.Tensor, levels: int, balance: float) -> Node:
    """Of the input that the layers share. A file's stand, since the weights that they came from are gone."""
    weights = [ContractionArgs(layer).weight for layer in layers]
    for piece in (piece for weight in weights for piece in stored_pieces(weight, scaled_weight)):
        if piece.steps and shape_of(piece.steps) == reach.shape:
            return piece.steps
    literal, groups = b.literal(reach), [groups_of(layer) for layer in layers]
    if (seen := choice_of(layers[0]).seen) and seen.deviation and choice_of(layers[0]).scaling == "per_token":
        return _vector(b, literal, scales.token_steps, literal, _deviation(b, seen), weights)
    return _vector(b, literal, scales.input_steps, literal, levels, balance, weights, groups)


def corrected_weight(b: Builder, layer: Node, steps: Node, mean: Node, settings: Settings) -> Int8Weight:
    """Its offsets give back what rounding takes from an average input."""
    weight, (pieces, known) = ContractionArgs(layer).weight, _stored(b, layer, steps)
    if known and _suit(pieces, layer, settings):
        return known
    values, units = _rounded(b, layer, steps, settings)
    # Each output of a transposed convolution meets only some of the taps, so it has no one average.
    if layer.target is compute.conv and ConvArgs(layer).geometry.transposed:
        return _noted(layer, Int8Weight(values, units, None), steps, settings)
    offsets = _vector(b, units, scales.rounding_offset, weight, values, steps, units, mean, groups_of(layer))
    if known and known.offsets:
        offsets = _vector(b, units, torch.add, offsets, known.offsets)
    return _noted(layer, Int8Weight(values, units, offsets), steps, settings)


def centred_weight(b: Builder, layer: Node, steps: Node | None, centre: Node | None, settings: Settings) -> Int8Weight:
    """Its offsets are the layer's response to the centre that is taken from the input."""
    weight, (pieces, known) = ContractionArgs(layer).weight, _stored(b, layer, steps)
    if known and _suit(pieces, layer, settings):
        return known
    values, units = _rounded(b, layer, steps, settings)
    offsets = known.offsets if known else centre and _vector(b, units, scales.response, weight, centre, 1)
    return _noted(layer, Int8Weight(values, units, offsets), steps, settings)


def _stored(b: Builder, layer: Node, steps: Node | None) -> tuple[list[StoredArgs], Int8Weight | None]:
    pieces = stored_pieces(ContractionArgs(layer).weight, scaled_weight)
    if not pieces or any(piece.steps is not steps for piece in pieces):
        return [], None
    values, units = joined(b, [piece.values for piece in pieces]), joined(b, [piece.units for piece in pieces])
    offsets = [piece.offsets for piece in pieces if piece.offsets]
    return pieces, Int8Weight(values, units, joined(b, offsets) if len(offsets) == len(pieces) else None)


def _suit(pieces: Sequence[StoredArgs], layer: Node, settings: Settings) -> bool:
    """Values from a CPU with another dot instruction are rounded again."""
    return all(tuple(piece.limits) == limits_of(layer, settings) for piece in pieces)


def limits_of(layer: Node, settings: Settings) -> scales.Limits:
    assert settings.isa
    shape, groups = shape_of(ContractionArgs(layer).weight), groups_of(layer)
    # The depthwise kernel never adds two products in 16 bits.
    is_depthwise = shape[:2] == (groups, 1) and groups > 1 and not settings.uses_onednn
    dot = int8_dot(settings.isa, shape[1])
    # oneDNN chains no sums, but leaves some layers to kernels that do.
    largest = 127 if is_depthwise else (int8_dot(settings.isa) if settings.uses_onednn else dot).largest_weight
    if dot.chain > 1 and choice_of(layer).scaling == "per_token" and choice_of(layer).seen:
        return scales.Limits(largest, dot.chain, scales.CHAINED_TOKEN_TOP)
    return scales.Limits(largest, dot.chain)


def _rounded(b: Builder, layer: Node, steps: Node | None, settings: Settings) -> tuple[Node, Node]:
    weight, groups, limits = ContractionArgs(layer).weight, groups_of(layer), limits_of(layer, settings)
    seen = choice_of(layer).seen
    if seen and seen.loadings and steps and layer.target is compute.linear:
        units = _vector(b, weight, scales.filter_steps, weight, steps, groups, limits, True)
        loadings = b.literal(torch.frombuffer(bytearray(seen.loadings), dtype=torch.int8).view(len(seen.low), -1))
        given = weight, steps, units, _deviation(b, seen), loadings, limits, settings.isa
        return b.add(compensated_weight, *given, shape=shape_of(weight), dtype=torch.int8), units
    units = _vector(b, weight, scales.filter_steps, weight, steps, groups, limits)
    args = weight, steps, groups, limits.largest, units
    return b.add(scales.rounded_weight, *args, shape=shape_of(weight), dtype=torch.int8), units


def _noted(layer: Node, rounded: Int8Weight, steps: Node | None, settings: Settings) -> Int8Weight:
    details = rounded.units, steps, rounded.offsets, groups_of(layer), tuple(limits_of(layer, settings))
    note_rounding(layer, ContractionArgs(layer).weight, scaled_weight, rounded.values, *details)
    return rounded

"""int8 linear layers in which each row of the input has a scale of its own, found at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from .._codegen.formula import Formula, apply
from .._ir.arguments import ContractionArgs
from .._ir.compute import SUM
from .._ir.graph import shape_of
from .._quant import scales
from .._settings import Settings
from .choices import choice_of
from .int8_layers import MIDDLE, finish_int8, statistics, to_bytes
from .int8_weights import Int8Weight, centred_weight, corrected_weight, input_steps, limits_of
from .lowering.builder import Builder
from .rough import with_rough_gelu

_F32 = torch.float32


def to_per_token_int8(b: Builder, layers: Sequence[Node], settings: Settings) -> None:
    """Each row of the input is scaled as it comes. Calibration, if there was any, balances the channels first."""
    top = min(limits_of(layer, settings).top for layer in layers)
    if not choice_of(layers[0]).seen:
        weights = [centred_weight(b, layer, None, None, settings) for layer in layers]
        return _scale_from_zero(b, layers, weights, MIDDLE, top)
    low, high, mean = statistics(layers)
    steps = input_steps(b, layers, torch.maximum(mean - low, high - mean), 1, scales.PER_TOKEN_BALANCE)
    for args in map(ContractionArgs, layers):
        args.epilogue = with_rough_gelu(args.epilogue)
    if (zero := scales.sparse_zero_point(low, high, mean)) is None:
        return _scale_between_ends(b, layers, steps, b.literal(mean), top, settings)
    weights = [corrected_weight(b, layer, steps, b.literal(mean), settings) for layer in layers]
    _scale_from_zero(b, layers, weights, zero * top // 255, top, b.map(lambda step: 1 / step, steps, dtype=_F32))


def _scale_from_zero(
    b: Builder, layers: Sequence[Node], weights: Sequence[Int8Weight], zero: int, top: int, *factors: Node
) -> None:
    """The byte `zero` stands for zero in every row, and none is above `top`."""
    x = ContractionArgs(layers[0]).x

    def balanced(value: Formula, *factor: Formula) -> Formula:
        return value * factor[0] if factor else value

    def row_step(*terms: Formula) -> Formula:
        value = balanced(*terms)
        if zero == MIDDLE:
            return apply("amax", apply("abs", value)) * (1 / 127)
        return apply("amax", apply("at_least", value, value * (1 - top / zero))) * (1 / (top - zero))

    step = b.map(row_step, x, *factors, dtype=_F32, axes=(len(shape_of(x)) - 1,), collapse=True)
    stored = _to_bytes(b, top, lambda step, *terms: apply("fma", balanced(*terms), 1 / step, zero), step, x, *factors)
    for layer, weight in zip(layers, weights):
        ContractionArgs(layer).x = stored
        finish_int8(b, layer, weight, zero, lambda step: SUM * step, [step])


def _scale_between_ends(
    b: Builder, layers: Sequence[Node], steps: Node, centre: Node, top: int, settings: Settings
) -> None:
    """The channels are centred, and a row's bytes span its least to its greatest value."""
    x = ContractionArgs(layers[0]).x
    *leading, depth = shape_of(x)

    def balancing(factor: Node | float) -> list[Node]:
        scale = b.map(lambda s, f: f / s, steps, factor, dtype=_F32)
        return [scale, b.map(lambda c, s: -c * s, centre, scale, dtype=_F32)]

    # One step finds both ends: how far the row reaches above its centre and below it, in levels.
    signs = b.literal(torch.tensor([[1 / top], [-1 / top]], dtype=_F32, device="cpu"))
    rows, axis = b.reshape(x, (*leading, 1, depth)), len(leading)
    ends = b.map(_greatest, rows, *balancing(signs), dtype=_F32, axes=(axis + 1,), collapse=True)
    above, below = (b.narrow(b.reshape(ends, (*leading, 2)), axis, side, 1) for side in (0, 1))

    def levels(above: Formula, below: Formula, *terms: Formula) -> Formula:
        inverse = 1 / (above + below)
        return apply("fma", apply("fma", *terms), inverse, below * top * inverse)

    stored = _to_bytes(b, top, levels, above, below, x, *balancing(1.0))
    for layer in layers:
        ContractionArgs(layer).x = stored
        weight = centred_weight(b, layer, steps, centre, settings)
        sums = b.add(scales.row_sums, weight.values, shape=shape_of(weight.units), dtype=_F32)
        floor = b.map(lambda each: each * -top, sums, dtype=_F32)
        finish_int8(b, layer, weight, 0, _from_levels, [above, below, floor])


def _to_bytes(b: Builder, top: int, levels: Callable[..., Formula], *inputs: Node) -> Node:
    """Rounding errors could lift a row with hardly any range past the top, and a 16-bit sum would then overflow."""
    return to_bytes(b, levels if top == 255 else lambda *terms: apply("at_most", levels(*terms), top), *inputs)


def _greatest(*terms: Formula) -> Formula:
    return apply("amax", apply("fma", *terms))


def _from_levels(above: Formula, below: Formula, floor: Formula) -> Formula:
    return apply("fma", SUM, above + below, below * floor)

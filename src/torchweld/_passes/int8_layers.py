"""What static and per-token int8 layers share: calibration's ranges, bytes, and the way back from integer sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from .._codegen.formula import Formula, apply, operand
from .._ir import compute
from .._ir.arguments import ContractionArgs
from .._ir.compute import SUM
from .._ir.graph import shape_of
from .choices import choice_of
from .int8_weights import Int8Weight
from .lowering.builder import Builder

_F32 = torch.float32
MIDDLE = 128  # the byte that stands for zero in a signed tensor


def statistics(layers: Sequence[Node]) -> list[torch.Tensor]:
    seen = [choice.seen for choice in map(choice_of, layers) if choice.seen]
    low, high, mean = (
        torch.tensor([getattr(layer, name) for layer in seen], dtype=_F32, device="cpu")
        for name in ("low", "high", "mean")
    )
    return [low.amin(0), high.amax(0), mean.mean(0)]


def along_channels(b: Builder, layer: Node, vector: Node) -> Node:
    trailing = len(shape_of(layer)) - 2 if layer.target is compute.conv else 0
    return b.reshape(vector, (*shape_of(vector), *[1] * trailing))


def to_bytes(b: Builder, function: Callable[..., Formula], *inputs: Node) -> Node:
    return b.map(
        lambda *terms: Formula("byte", torch.uint8, (function(*terms),)), *inputs, dtype=torch.uint8, working=_F32
    )


def finish_int8(
    b: Builder,
    layer: Node,
    weight: Int8Weight,
    zero: int,
    scaled: Callable[..., Formula] = lambda: SUM,
    scales_from: Sequence[Node] = (),
) -> None:
    """The epilogue first turns the integer sum into the real one. `scaled` applies each row's scale to it."""
    args, (rounded, units, offset) = ContractionArgs(layer), weight
    parts = [part for part in (args.bias, offset) if part]
    shift = b.map(lambda *terms: sum(terms[1:], terms[0]), *parts, dtype=_F32) if parts else b.scalar(0, _F32)
    extra = [along_channels(b, layer, units), along_channels(b, layer, b.expand(shift, shape_of(units)))]
    first = len(args.operands) + 1
    total = scaled(*(operand(first + 2 + at, _F32) for at in range(len(scales_from))))
    real = apply("fma", total, operand(first, _F32), operand(first + 1, _F32))
    args.weight, args.bias, args.zero_point = rounded, None, zero
    args.epilogue = args.epilogue.substitute({0: real})
    args.operands = [*args.operands, *extra, *scales_from]

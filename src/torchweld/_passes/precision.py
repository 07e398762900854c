"""Rewrites layers in the precision that was chosen for them. Later fusion moves the conversions into epilogues."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch.fx import Graph, Node

from .._codegen.dots import has_bf16_dot
from .._codegen.formula import Formula, apply, operand
from .._ir import compute
from .._ir.arguments import ContractionArgs, PoolArgs
from .._ir.graph import add_node, dtype_of, erase_unused, is_constant, nodes_of, shape_of, sole_user, spec_of
from .._ir.stored import narrow_weight
from .._quant import scales
from .._settings import Settings
from .choices import GROUPED, choice_of
from .int8_layers import MIDDLE, along_channels, finish_int8, statistics, to_bytes
from .int8_weights import corrected_weight, input_steps
from .lowering.builder import Builder
from .per_token import to_per_token_int8
from .roundings import joined, note_rounding, stored_pieces
from .storage import narrow_residual

_F32 = torch.float32
_MOST_TERMS = 2**31 // (255 * 127)  # that an int32 sum can hold
_HIDES_A_PASS = 256  # products for each value of an input, beside which rounding it in a step of its own costs little
# On finite numbers of a network's size, these give finite numbers.
_TAME = {"operand", "constant", "cast", "add", "sub", "mul", "fma", "at_least", "at_most", "where", "lt", "le"}

Decode = Callable[[Formula, Callable[[Node], Formula]], Formula]


def lower_precisions(graph: Graph, settings: Settings) -> None:
    readers: dict[tuple[Node, str, str, bool], list[Node]] = defaultdict(list)
    for layer in nodes_of(graph, compute.linear, compute.conv):
        precision, scaling, _ = choice_of(layer)
        args = ContractionArgs(layer)
        is_int8 = precision == "int8" and scaling != GROUPED
        if precision == "bf16" or (is_int8 and math.prod(shape_of(args.weight)[1:]) <= _MOST_TERMS):
            readers[args.x, precision, scaling, layer.target is compute.conv].append(layer)
    for (_, precision, scaling, _), layers in readers.items():
        rewrite = _to_bf16 if precision == "bf16" else _to_static_int8 if scaling == "static" else to_per_token_int8
        b = Builder(graph, layers[0], f"to {precision}")
        with graph.inserting_before(layers[0]):
            rewrite(b, layers, settings)


def _to_bf16(b: Builder, layers: Sequence[Node], settings: Settings) -> None:
    x = ContractionArgs(layers[0]).x
    for args in map(ContractionArgs, layers):
        weight = args.weight
        if pieces := stored_pieces(weight, narrow_weight):
            args.weight = joined(b, [piece.values for piece in pieces])
        elif is_constant(weight):  # any other is rounded as it is packed
            args.weight = b.cast(weight, torch.bfloat16)
            note_rounding(args.node, weight, narrow_weight, args.weight)
    # Without the dot instruction the arithmetic is fp32's, and narrow inputs would only lose digits.
    has_dot = settings.uses_onednn or (settings.isa is not None and has_bf16_dot(settings.isa))
    channels = shape_of(x)[1 if layers[0].target is compute.conv else -1]
    if has_dot and dtype_of(x) != torch.bfloat16 and channels % 2 == 0:
        _encode(b, x, layers, lambda source: b.cast(source, torch.bfloat16), lambda stored, _: stored)


def _to_static_int8(b: Builder, layers: Sequence[Node], settings: Settings) -> None:
    """Each channel of the input has one scale, from calibration."""
    x, (low, high, mean) = ContractionArgs(layers[0]).x, statistics(layers)
    zero = 0 if low.min() >= 0 else MIDDLE
    seen = choice_of(layers[0]).seen
    has_tail = seen and seen.count and not zero and not seen.has_ceiling and x.op != "placeholder"
    reach = torch.maximum(-low, high) * (scales.headroom(seen.count) if seen and has_tail else 1)
    steps = input_steps(b, layers, reach, 255 - zero, scales.static_balance(seen.count if seen else 0))
    by_channel = along_channels(b, layers[0], steps)

    def encode(source: Node) -> Node:
        # A byte cannot be NaN, so such a call goes to eager.
        check = (lambda value: value) if _is_surely_finite(source) else (lambda value: apply("finite", value))
        inverse = b.map(lambda step: 1 / step, by_channel, dtype=_F32)
        return to_bytes(b, lambda value, scale: apply("fma", check(value), scale, zero), source, inverse)

    def decode(stored: Formula, constant: Callable[[Node], Formula]) -> Formula:
        return (stored.to(_F32) - zero if zero else stored.to(_F32)) * constant(by_channel)

    # A long tail makes the steps coarse, and a chain of residual sums would add up their errors.
    products = sum(math.prod(shape_of(ContractionArgs(layer).weight)) for layer in layers) / len(low)
    is_conv, keeps_residual = layers[0].target is compute.conv, has_tail and products >= _HIDES_A_PASS
    if keeps_residual:
        narrow_residual(x, layers, settings)
    _encode(b, x, layers, encode, decode if is_conv and not keeps_residual else None)
    for layer in layers:
        finish_int8(b, layer, corrected_weight(b, layer, steps, b.literal(mean), settings), zero)


def _is_surely_finite(x: Node) -> bool:
    if x.target not in compute.CONTRACTIONS or dtype_of(ContractionArgs(x).x) != torch.uint8:
        return False
    args = ContractionArgs(x)
    bounded = all(
        (source.meta["operators"] == ("to int8",) and (is_constant(source) or dtype_of(source) == torch.uint8))
        or _is_surely_finite(source)
        for source in args.operands
    )
    return bounded and all(term.op in _TAME for term in args.epilogue.terms)


def _encode(b: Builder, x: Node, layers: Sequence[Node], encode: Callable[[Node], Node], decode: Decode | None) -> None:
    """Gives the layers an encoded input. If only residual sums read `x` besides, they decode that, and `x` is gone."""
    others = [user for user in x.users if user not in layers or x in ContractionArgs(user).operands]
    residual = decode is not None and all(
        user.target in compute.CONTRACTIONS and not ContractionArgs(user).sums_over(x) and user >= layers[0]
        and choice_of(user).precision == choice_of(layers[0]).precision
        for user in others
    )  # fmt: skip
    pool = PoolArgs(x)
    is_max_pool = x.target is compute.pool and pool.kind == "max" and sole_user(pool.x) is x
    if is_max_pool and (residual or not others):
        # Rounding keeps the order of values, so the pool can run on the narrow ones.
        source = encode(pool.x)
        spec = spec_of(x)._replace(dtype=dtype_of(source))
        stored = add_node(b.graph, compute.pool, pool.replacing(x=source), spec, x.meta)
    else:
        stored = encode(x)
    for layer in layers:
        ContractionArgs(layer).x = stored
    for user in others if residual and decode else ():
        _read_decoded(user, x, stored, decode)  # type: ignore[arg-type]
    erase_unused(x)


def _read_decoded(layer: Node, x: Node, stored: Node, decode: Decode) -> None:
    args = ContractionArgs(layer)
    operands = list(args.operands)

    def constant(node: Node) -> Formula:
        operands.append(node)
        return operand(len(operands), dtype_of(node))

    position = operands.index(x) + 1
    operands[position - 1] = stored
    decoded = decode(operand(position, dtype_of(stored)), constant).to(dtype_of(x))
    args.epilogue, args.operands = args.epilogue.substitute({position: decoded}), operands

"""The multiply-and-add of each number format: total += a . b within each 32-bit lane."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from .formats import WeightFormat
from .function import current
from .isa import Isa
from .values import Value, call_named, constant, fma, larger, smaller

FEW_CHANNELS = 16  # fewer do not pay for a tap's own loop, so a layer's lanes run across its taps


@dataclass(frozen=True)
class Dot:
    name: str
    source: torch.dtype
    sums: torch.dtype
    instruction: Callable[[Value, Value, Value], Value] = field(compare=False, repr=False)
    definition: Callable[[Value, Value, Value], Value] = field(compare=False, repr=False)  # in plain vector arithmetic
    spare_registers: int = 0
    largest_weight: int = 0  # of an integer format: with none larger, nothing saturates
    is_quick: bool = True  # False where it pays only in a tile, which uses each input many times
    chain: int = 1  # lanes of weights whose products share 16-bit sums. The weights must be rounded to fit.
    format: WeightFormat | None = None  # of weights with a scale for each group, whose chain is a block

    @property
    def group(self) -> int:
        """How many numbers share a lane."""
        return 4 // self.source.itemsize

    @property
    def lane(self) -> torch.dtype:
        return torch.float32 if self.group == 1 else torch.int32

    def __call__(self, total: Value, a: Value, b: Value) -> Value:
        return (self.definition if current().portable else self.instruction)(total, a, b)

    def accumulate(self, totals: Sequence[Value], steps: Iterable[Iterable[tuple[Value, Value]]]) -> list[Value]:
        """Each step has a pair of factors for each total. A chained dot takes at most `chain` steps."""
        if self.chain == 1:
            for step in steps:
                totals = [self(total, a, b) for total, (a, b) in zip(totals, step)]
            return list(totals)
        if self.sums == torch.float32:
            return _winograd(totals, *steps)
        halves: list[Value] = []
        for step in steps:
            products = (pair_products(a, b) for a, b in step)
            halves = [in_order(half + product) for half, product in zip(halves, products)] if halves else list(products)
        return [total + widened(half) for total, half in zip(totals, halves)]


def _fp32(total: Value, a: Value, b: Value) -> Value:
    return fma(a, b, total)


def _winograd(totals: Sequence[Value], *steps: Iterable[tuple[Value, Value]]) -> list[Value]:
    """Two steps share a multiplication, as in `_kernels/inner_product.py`. With a plain third, no unit is idle."""
    first, second, plain = steps
    totals = [fma(x1 + w2, x2 + w1, total) for total, (x1, w1), (x2, w2) in zip(totals, first, second)]
    return [fma(x, w, total) for total, (x, w) in zip(totals, plain)]


def _bf16(total: Value, a: Value, b: Value) -> Value:
    pairs = f"<{2 * a.lanes} x bfloat>"
    operands = (f"{pairs} {current().assign(f'bitcast {value} to {pairs}')}" for value in (a, b))
    name = "aarch64.neon.bfdot.v4f32.v8bf16" if current().isa.is_arm else "x86.avx512bf16.dpbf16ps.512"
    return Value(call_named(f"llvm.{name}", total.type, str(total), *operands), total.dtype, a.lanes)


def _bf16_definition(total: Value, a: Value, b: Value) -> Value:
    total = fma((a & -0x10000).bits_as(torch.float32), (b & -0x10000).bits_as(torch.float32), total)
    return fma((a << 16).bits_as(torch.float32), (b << 16).bits_as(torch.float32), total)


def _byte_products(a: Value, b: Value) -> list[Value]:
    """Unsigned bytes of `a` times signed bytes of `b`."""
    return [((a >> shift) & 0xFF) * ((b << (24 - shift)) >> 24) for shift in (0, 8, 16, 24)]


def _bytes_definition(total: Value, a: Value, b: Value) -> Value:
    return sum(_byte_products(a, b), total)


def _byte_instruction(name: str, total: Value, a: Value, b: Value) -> Value:
    quads = (str(value.bits_as(torch.int8)) for value in (a, b))
    return Value(call_named(f"llvm.{name}", total.type, str(total), *quads), total.dtype, a.lanes)


def _vnni(total: Value, a: Value, b: Value) -> Value:
    return _byte_instruction(f"x86.avx512.vpdpbusd.{32 * a.lanes}", total, a, b)


def _usdot(total: Value, a: Value, b: Value) -> Value:
    return _byte_instruction("aarch64.neon.usdot.v4i32.v16i8", total, a, b)


def _udot(total: Value, a: Value, b: Value) -> Value:
    """`udot` has no signed side, so this is a . (b + 128) - a . 128. A tile's row shares the second term."""
    name, offset = "aarch64.neon.udot.v4i32.v16i8", constant(0x80808080, a.dtype, a.lanes)
    excess = _byte_instruction(name, constant(0, total.dtype, a.lanes), a, offset)
    return _byte_instruction(name, total - excess, a, b ^ offset)


def _halves(total: Value, a: Value, b: Value) -> Value:
    """Even and odd bytes are multiplied in 16 bits, where one product fits, and neighbours are added in 32."""
    a, b = a.bits_as(torch.int16), b.bits_as(torch.int16)
    for products in ((a & 0xFF) * ((b << 8) >> 8), ((a >> 8) & 0xFF) * (b >> 8)):
        pairs = call_named("llvm.aarch64.neon.saddlp.v4i32.v8i16", total.type, str(products))
        total += Value(pairs, total.dtype, total.lanes)
    return total


def pair_products(a: Value, b: Value) -> Value:
    """Each pair of products is summed in 16 bits, with saturation."""
    if current().portable:
        products = _byte_products(a, b)
        low, high = (smaller(larger(products[at] + products[at + 1], -0x8000), 0x7FFF) for at in (0, 2))
        return ((low & 0xFFFF) | (high << 16)).bits_as(torch.int16)
    name, like = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[a.lanes], constant(0, torch.int16, 2 * a.lanes)
    quads = (str(value.bits_as(torch.int8)) for value in (a, b))
    return Value(call_named(f"llvm.x86.{name}", like.type, *quads), like.dtype, like.lanes)


def in_order(value: Value) -> Value:
    """Hides where a sum comes from, or LLVM would regroup the chain into a tree, which needs twice the registers."""
    return value if current().portable else value.derive(f'call {value.type} asm "", "=v,0"({value})')


def widened(halves: Value) -> Value:
    """The sum of each lane's two halves."""
    whole = halves.bits_as(torch.int32)
    if current().portable:
        return ((whole << 16) >> 16) + (whole >> 16)
    name, ones = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[whole.lanes], constant(1, torch.int16, halves.lanes)
    return Value(call_named(f"llvm.x86.{name}", whole.type, str(halves), str(ones)), whole.dtype, whole.lanes)


def _pairs(total: Value, a: Value, b: Value) -> Value:
    return total + widened(pair_products(a, b))


FP32 = Dot("fp32", torch.float32, torch.float32, _fp32, _fp32)
WINOGRAD = replace(FP32, name="winograd", spare_registers=7, chain=3)
BF16 = Dot("bf16", torch.bfloat16, torch.float32, _bf16, _bf16_definition)
_VNNI = Dot("vnni", torch.uint8, torch.int32, _vnni, _bytes_definition, largest_weight=127)
_PAIRS = Dot("pairs", torch.uint8, torch.int32, _pairs, _pairs, spare_registers=2, largest_weight=64, is_quick=False)
# Widening takes the multiplier too, so it is done once for several lanes.
_CHAINED = replace(_PAIRS, name="chained", largest_weight=127, chain=4)
_USDOT = Dot("usdot", torch.uint8, torch.int32, _usdot, _bytes_definition, largest_weight=127)
# LLVM overlaps the steps of an unrolled loop, which doubles the temporaries of these two.
_UDOT = Dot(
    "udot", torch.uint8, torch.int32, _udot, _bytes_definition, spare_registers=8, largest_weight=127, is_quick=False
)
_HALVES = Dot(
    "halves",
    torch.uint8,
    torch.int32,
    _halves,
    _bytes_definition,
    spare_registers=15,
    largest_weight=127,
    is_quick=False,
)

# Each with the feature that it needs, best first.
_INT8_DOTS = {"avx512vnni": _VNNI, "avxvnni": _VNNI, "avx2": _PAIRS, "i8mm": _USDOT, "dotprod": _UDOT, "neon": _HALVES}


def int8_dot(isa: Isa, channels: int = 0) -> Dot:
    """For a layer whose filters each read this many channels."""
    best = next(dot for feature, dot in _INT8_DOTS.items() if isa.has(feature))
    return _CHAINED if best is _PAIRS and channels >= FEW_CHANNELS else best


def sums_pairs(isa: Isa) -> bool:
    """Whether products of bytes are first added in 16 bits."""
    return int8_dot(isa) is _PAIRS


def has_bf16_dot(isa: Isa) -> bool:
    return isa.has("avx512bf16") or isa.has("bf16")

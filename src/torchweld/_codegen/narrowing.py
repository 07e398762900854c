"""A layer's sums as bytes or as bfloat16, in the few instructions that x86 has for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .function import current
from .values import Number, Value, call_named, llvm_type, nearest_byte, nearest_integer, shuffle, smaller, split

_GROUP = 4
# By the number of lanes: 32 bits to 16, and 16 to unsigned 8. Both saturate, and work within each 128 bits.
_PACKS = {8: ("avx2.packssdw", "avx2.packuswb"), 16: ("avx512.packssdw.512", "avx512.packuswb.512")}


def _pack(name: str, a: Value, b: Value, dtype: torch.dtype) -> Value:
    return Value(call_named(f"llvm.x86.{name}", llvm_type(dtype, 2 * a.lanes), str(a), str(b)), dtype, 2 * a.lanes)


def _rounds_at_once(x: Value) -> bool:
    return not current().portable and current().isa.has("avx512bf16") and x.lanes == current().isa.lanes


def _converted(name: str, *vectors: Value) -> Value:
    lanes = sum(vector.lanes for vector in vectors)
    rounded = call_named(f"llvm.x86.avx512bf16.{name}.512", f"<{lanes} x bfloat>", *map(str, vectors))
    cast = f"bitcast <{lanes} x bfloat> {rounded} to {llvm_type(torch.bfloat16, lanes)}"
    return vectors[0].derive(cast, torch.bfloat16, lanes)


def nearest_bfloat16(x: Value) -> Value:
    """May take a subnormal number for zero, as the dot instruction does."""
    return _converted("cvtneps2bf16", x) if _rounds_at_once(x) else x.to(torch.bfloat16)


def nearest_bfloat16s(vectors: Sequence[Value]) -> list[Value]:
    """`nearest_bfloat16` of each, two in one instruction."""
    if len(vectors) > 2:
        return nearest_bfloat16s(vectors[:2]) + nearest_bfloat16s(vectors[2:])
    if len(vectors) == 1 or not all(map(_rounds_at_once, vectors)):
        return list(map(nearest_bfloat16, vectors))
    low, high = vectors
    return split(_converted("cvtne2ps2bf16", high, low), low.lanes)


def nearest_bytes(vectors: Sequence[Value], ceilings: Sequence[Value] = ()) -> list[Value]:
    """`nearest_byte` of each, or of its ceiling if that is less."""
    if current().portable or current().isa.is_arm or len(vectors) == 1:
        return list(map(nearest_byte, map(smaller, vectors, ceilings) if ceilings else vectors))
    if len(vectors) > _GROUP:
        return nearest_bytes(vectors[:_GROUP], ceilings[:_GROUP]) + nearest_bytes(vectors[_GROUP:], ceilings[_GROUP:])
    # Past int32, the conversion gives the least integer. Many vectors share a ceiling, so that takes the limit.
    limits: list[Number] = [smaller(each, 255.0) for each in ceilings] or [255.0] * len(vectors)
    lanes = current().isa.lanes
    wholes = [nearest_integer(smaller(vector.spread(lanes), limit)) for vector, limit in zip(vectors, limits)]
    to_words, to_bytes = _PACKS[lanes]
    first = _pack(to_words, wholes[0], wholes[1], torch.int16)
    second = _pack(to_words, wholes[2], wholes[-1], torch.int16) if len(wholes) > 2 else first
    quads = _pack(to_bytes, first, second, torch.uint8).bits_as(torch.int32)
    ordered = shuffle(quads, quads, [part * _GROUP + at for at in range(_GROUP) for part in range(lanes // 4)])
    return split(ordered.bits_as(torch.uint8), lanes)[: len(vectors)]

"""A layer's sums as bytes or as bfloat16, in the few instructions that x86 has for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .function import current
from .values import Value, call_named, llvm_type, nearest_byte, nearest_integer, shuffle, smaller

_GROUP = 4
# By the number of lanes: 32 bits to 16, and 16 to unsigned 8. Both saturate, and work within each 128 bits.
_PACKS = {8: ("avx2.packssdw", "avx2.packuswb"), 16: ("avx512.packssdw.512", "avx512.packuswb.512")}


def _pack(name: str, a: Value, b: Value, dtype: torch.dtype) -> Value:
    return Value(call_named(f"llvm.x86.{name}", llvm_type(dtype, 2 * a.lanes), str(a), str(b)), dtype, 2 * a.lanes)


def _rounded(x: Value) -> Value:
    return nearest_integer(smaller(x, 255.0))  # past int32, the conversion gives the least integer


def nearest_bfloat16(x: Value) -> Value:
    """May take a subnormal number for zero, as the dot instruction does."""
    if current().portable or not current().isa.has("avx512bf16") or x.lanes != current().isa.lanes:
        return x.to(torch.bfloat16)
    halves = f"<{x.lanes} x bfloat>"
    rounded = call_named("llvm.x86.avx512bf16.cvtneps2bf16.512", halves, str(x))
    return x.derive(f"bitcast {halves} {rounded} to {llvm_type(torch.bfloat16, x.lanes)}", torch.bfloat16)


def nearest_bytes(vectors: Sequence[Value]) -> list[Value]:
    """`nearest_byte` of each."""
    if current().portable or current().isa.is_arm or len(vectors) == 1:
        return list(map(nearest_byte, vectors))
    if len(vectors) > _GROUP:
        return nearest_bytes(vectors[:_GROUP]) + nearest_bytes(vectors[_GROUP:])
    lanes = current().isa.lanes
    (to_words, to_bytes), wholes = _PACKS[lanes], [_rounded(vector.spread(lanes)) for vector in vectors]
    first = _pack(to_words, wholes[0], wholes[1], torch.int16)
    second = _pack(to_words, wholes[2], wholes[-1], torch.int16) if len(wholes) > 2 else first
    quads = _pack(to_bytes, first, second, torch.uint8).bits_as(torch.int32)
    ordered = shuffle(quads, quads, [part * _GROUP + at for at in range(_GROUP) for part in range(lanes // 4)])
    ordered = ordered.bits_as(torch.uint8)
    return [shuffle(ordered, ordered, range(at * lanes, (at + 1) * lanes)) for at in range(len(vectors))]

"""The table of instruction sets, and the choice among them."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit values in one vector
    registers: int
    triple: str
    cpu: str  # LLVM's name for the baseline
    features: frozenset[str]

    @property
    def on_host(self) -> bool:
        """Whether this CPU has the row's instructions. If not, kernels are built from portable definitions."""
        return self.features <= _host_features()

    def has(self, feature: str) -> bool:
        return feature in self.features


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512_bf16", 16, 32, _X86, "x86-64-v4", _AVX512 | {"avx512vnni", "avx512bf16"}),
        Isa("avx512_vnni", 16, 32, _X86, "x86-64-v4", _AVX512 | {"avx512vnni"}),
        Isa("avx512", 16, 32, _X86, "x86-64-v4", _AVX512),
        Isa("avx2", 8, 16, _X86, "x86-64-v3", _AVX2),
    )
}


@functools.cache
def _host_features() -> frozenset[str]:
    # The runtime calls Linux's C library and GNU OpenMP, so no row fits another system.
    if sys.platform != "linux":
        return frozenset()
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def has_amx(isa: Isa) -> bool:
    """False under a lower row than the host's best, which asks for that row's kernels."""
    return isa.has("avx512bf16") and {"amx-bf16", "amx-int8"} <= _host_features()


def select_isa() -> Isa | None:
    """The row that `TORCHWELD_ISA` names, or else the host's best. None on a CPU that has no row."""
    usable = [isa for isa in ISAS.values() if isa.on_host]
    wanted = os.environ.get("TORCHWELD_ISA", "").strip().lower()
    if not wanted:
        return usable[0] if usable else None
    if wanted not in ISAS:
        raise ValueError(f"TORCHWELD_ISA={wanted!r} is not an instruction set: choose from {', '.join(ISAS)}")
    if ISAS[wanted] not in usable:
        offered = ", ".join(isa.name for isa in usable) or "none of them"
        raise ValueError(f"TORCHWELD_ISA={wanted!r} needs instructions that this CPU lacks: it has {offered}")
    return ISAS[wanted]

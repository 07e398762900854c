"""The table of instruction sets, and the choice among them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import llvmlite.binding as llvm

from .. import _system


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
        """Whether this CPU has the target's instructions. If not, kernels are built from portable definitions."""
        return self.features <= _host_features()

    @property
    def is_arm(self) -> bool:
        return self.triple == _ARM

    def has(self, feature: str) -> bool:
        return feature in self.features


_X86, _ARM = _system.X86_TRIPLE, _system.ARM_TRIPLE
_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_NEON = frozenset({"fp-armv8", "neon"})
_NEON_DOT = _NEON | {"lse", "dotprod"}

# Where Linux reports each Arm feature: an entry of the auxiliary vector, and a bit (asm/hwcap.h).
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_CAPABILITIES = {
    "fp-armv8": (_AT_HWCAP, 0),
    "neon": (_AT_HWCAP, 1),
    "lse": (_AT_HWCAP, 8),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}

# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512_bf16", 16, 32, _X86, "x86-64-v4", _AVX512 | {"avx512vnni", "avx512bf16"}),
        Isa("avx512_vnni", 16, 32, _X86, "x86-64-v4", _AVX512 | {"avx512vnni"}),
        Isa("avx512", 16, 32, _X86, "x86-64-v4", _AVX512),
        Isa("avx2_vnni", 8, 16, _X86, "x86-64-v3", _AVX2 | {"avxvnni"}),
        Isa("avx2", 8, 16, _X86, "x86-64-v3", _AVX2),
        Isa("neon_bf16", 4, 32, _ARM, "generic", _NEON_DOT | {"i8mm", "bf16"}),
        Isa("neon_dot", 4, 32, _ARM, "generic", _NEON_DOT),
        Isa("neon", 4, 32, _ARM, "generic", _NEON),
    )
}


def arm_features(auxiliary_value: Callable[[int], int]) -> frozenset[str]:
    return frozenset(name for name, (entry, bit) in _ARM_CAPABILITIES.items() if auxiliary_value(entry) >> bit & 1)


@functools.cache
def _host_features() -> frozenset[str]:
    if not _system.runs_kernels():
        return frozenset()
    if _system.is_arm():
        # LLVM's own list for an Arm host can leave out the dot instructions.
        return arm_features(_system.auxiliary_value)
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def has_amx(isa: Isa) -> bool:
    """False under a lower target than the host's best, which asks for that target's kernels."""
    return isa.has("avx512bf16") and {"amx-bf16", "amx-int8"} <= _host_features()


def has_spare_adders(isa: Isa) -> bool:
    """Whether the core adds two vectors in the cycle in which it multiplies two, and has the registers to use that."""
    return isa.has("avx512f") and isa.on_host and llvm.get_host_cpu_name() == "znver5"


def select_isa() -> Isa | None:
    """The target that `TORCHWELD_ISA` names, or else the host's best. None on a CPU that has no target."""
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

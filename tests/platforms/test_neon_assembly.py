import re

import pytest

from torchweld._codegen.dots import BF16, FP32, int8_dot
from torchweld._codegen.isa import ISAS
from torchweld._codegen.jit import assembly_of
from torchweld._kernels.tile import Tile, tile_shape
from torchweld._runtime.threads import _Worker

DOTS = {
    "fmla": ("neon", FP32),
    "bfdot": ("neon_bf16", BF16),
    "usdot": ("neon_bf16", int8_dot(ISAS["neon_bf16"])),
    "udot": ("neon_dot", int8_dot(ISAS["neon_dot"])),
    "sadalp": ("neon", int8_dot(ISAS["neon"])),
}


@pytest.mark.parametrize("vectors", [1, 2, 3, 4])
@pytest.mark.parametrize("instruction", DOTS)
def test_the_inner_loop_has_the_dot_instruction_and_does_not_spill(instruction, vectors):
    row, dot = DOTS[instruction]
    rows = tile_shape(ISAS[row], vectors, dot).rows
    assembly = assembly_of(Tile(rows, vectors, dot), ISAS[row])
    blocks = re.split(r"^\.LBB\w+:|^\s+(?:b|b\.\w+|[ct]bn?z)\s", assembly, flags=re.MULTILINE)
    body = max(blocks, key=lambda block: block.count(f"\t{instruction}\t"))
    assert body.count(f"\t{instruction}\t") >= rows * vectors
    assert "[sp" not in body, body


@pytest.mark.parametrize(("row", "hint"), [("neon", "isb"), ("avx2", "pause")])
def test_waiting_threads_tell_the_core(row, hint):
    assert f"\t{hint}" in assembly_of(_Worker(), ISAS[row])

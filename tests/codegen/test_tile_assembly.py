import re

import pytest

from torchweld._codegen.isa import ISAS
from torchweld._codegen.jit import assembly_of
from torchweld._kernels.tile import Tile, tile_shape


@pytest.mark.parametrize("vectors", [1, 2, 3, 4])
@pytest.mark.parametrize("row", ["avx512", "avx2"])
def test_the_inner_loop_is_fused_multiplies_and_spills_no_vector(row, vectors):
    isa = ISAS[row]
    vectors = min(vectors, isa.registers // 8)
    rows, register = tile_shape(isa, vectors).rows, "zmm" if isa.lanes == 16 else "ymm"
    blocks = re.split(r"^\.LBB\w+:", assembly_of(Tile(rows, vectors), isa), flags=re.MULTILINE)
    busiest = max(blocks, key=lambda block: block.count("vfmadd"))
    body = re.split(r"^\s+j\w+\s", busiest, flags=re.MULTILINE)[0]
    multiplies = len(re.findall(rf"vfmadd\d+ps\s.*%{register}", body))
    assert multiplies and multiplies % (rows * vectors) == 0
    assert not re.search(r"vmulps|vaddps|mm\d.*\(%rsp|\(%rsp.*mm\d", body), body
    assert "(%rsp" not in body, body

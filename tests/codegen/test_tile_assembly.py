import re

import pytest

from torchweld._codegen.dots import int8_dot
from torchweld._codegen.formats import INT4, INT8
from torchweld._codegen.isa import ISAS
from torchweld._codegen.jit import assembly_of
from torchweld._kernels.grouped_tile import GroupedTile, grouped_dot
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


@pytest.mark.parametrize("format", [None, INT8, INT4], ids=["plain", "int8 groups", "int4 groups"])
def test_avx_vnni_has_its_own_encoding_and_nothing_of_avx512(format):
    isa = ISAS["avx2_vnni"]
    shape = tile_shape(isa, 2, grouped_dot(isa, format) if format else int8_dot(isa, 64))
    tile = GroupedTile(shape.rows, 2, format) if format else Tile(shape.rows, 2, shape.dot)
    assembly = assembly_of(tile, isa)
    assert len(re.findall(r"\{vex\}\s+vpdpbusd\s.*%ymm", assembly)) == assembly.count("vpdpbusd") >= 2 * shape.rows
    assert not re.search(r"%zmm|%k\d|%ymm(1[6-9]|[23]\d)|vpmaddubsw", assembly)
    busiest = max(re.split(r"^\.LBB\w+:", assembly, flags=re.MULTILINE), key=lambda block: block.count("vpdpbusd"))
    assert format or "(%rsp" not in re.split(r"^\s+j\w+\s", busiest, flags=re.MULTILINE)[0]

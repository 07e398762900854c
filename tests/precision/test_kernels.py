"""The bf16 and int8 forms of each contraction, on each engine, against the fused operators' definitions."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import check, constant
from torchweld._backends.native import filters
from torchweld._codegen.dots import BF16, has_bf16_dot, int8_dot
from torchweld._codegen.formula import Formula, apply, operand
from torchweld._codegen.isa import ISAS
from torchweld._codegen.jit import assembly_of
from torchweld._ir import compute
from torchweld._ir.compute import SUM, ConvGeometry
from torchweld._kernels.copy import Interleave
from torchweld._kernels.tile import Tile, best_tile
from torchweld._passes.lowering.elementwise import gelu
from torchweld._quant import scales

F32 = torch.float32
INT8_ROWS, BF16_ROWS = ["avx512_vnni", "avx512", "avx2_vnni", "avx2"], ["avx512_bf16", "avx512", "avx2"]
EDGES = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 70])
FEW = settings(max_examples=12)


@pytest.fixture(autouse=True)
def never_amx(use_isa):
    pass


def rounded(isa, weight):
    dot = int8_dot(isa, weight.shape[1])
    units = scales.filter_steps(weight, None, 1, scales.Limits(dot.largest_weight, dot.chain))
    return constant(scales.rounded_weight(weight, None, 1, dot.largest_weight, units))


def int8_operands(isa, x_shape, weight_shape):
    return torch.randint(0, 256, x_shape, dtype=torch.uint8), rounded(isa, torch.rand(weight_shape) - 0.5)


def check_int8(operator, *args, zero_point, **options):
    def set_zero_point(graph, _):
        graph.find_nodes(op="call_function", target=operator)[0].kwargs = {"zero_point": zero_point}

    outcome = check(operator, *args, expected=operator(*args, zero_point=zero_point), prepare=set_zero_point, **options)
    assert outcome.plan.placements[0].precision == "int8" or options.get("engine") == "aten"
    return outcome.result


@st.composite
def convolutions(draw):
    """(input shape, weight shape, geometry)"""
    rank, groups, transposed = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 3])), draw(st.booleans())
    depth, columns = draw(st.sampled_from([(1, 1), (3, 8), (4, 17), (18, 33), (21, 5)]))
    stride, dilation, taps = (draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (2, 2, 3))
    before, after = (draw(st.tuples(*[st.integers(0, 2)] * rank)) for _ in range(2))
    geometry = ConvGeometry(stride, dilation, before, after, groups, transposed)
    return (2, depth * groups, *(7, 9)[:rank]), (columns * groups, depth, *taps), geometry


@pytest.mark.parametrize("row", INT8_ROWS)
@FEW
@given(rows=EDGES, depth=EDGES, columns=EDGES, zero_point=st.sampled_from([0, 128]))
def test_int8_linear_is_exact(row, rows, depth, columns, zero_point):
    x, weight = int8_operands(ISAS[row], (rows, depth), (columns, depth))
    check_int8(compute.linear, x, weight, None, SUM, [], zero_point=zero_point, isa=ISAS[row], tolerance=0)


@pytest.mark.parametrize("row", INT8_ROWS)
@FEW
@given(case=convolutions(), zero_point=st.sampled_from([0, 128]))
def test_int8_convolution_is_exact_at_the_padding_too(row, case, zero_point):
    x, weight = int8_operands(ISAS[row], *case[:2])
    check_int8(compute.conv, x, weight, None, SUM, [], case[2], zero_point=zero_point, isa=ISAS[row], tolerance=1e-6)


@pytest.mark.parametrize("row", INT8_ROWS)
@pytest.mark.parametrize("channels", [15, 63, 64, 65, 144])
def test_int8_depthwise_is_exact_around_whole_vectors(row, channels):
    x, weight = int8_operands(ISAS["avx512_vnni"], (2, channels, 5, 7), (channels, 1, 3, 3))
    geometry = ConvGeometry((1, 2), (1, 1), (1, 1), (1, 0), channels, False)
    check_int8(compute.conv, x, weight, None, SUM, [], geometry, zero_point=128, isa=ISAS[row], tolerance=0)


@pytest.mark.parametrize("row", ["avx512_vnni", "avx2_vnni"])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (3, 1, 2), (2, 1, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1)]
)
def test_int8_depthwise_is_exact_with_four_lines_in_a_lane(row, taps, stride, dilation):
    x, weight = int8_operands(ISAS[row], (2, 35, 11, 16), (35, 1, taps, taps))
    geometry = ConvGeometry((stride, stride), (dilation, 1), (2, 1), (1, 2), 35, False)
    check_int8(compute.conv, x, weight, None, SUM, [], geometry, zero_point=128, isa=ISAS[row], tolerance=0)


@pytest.mark.parametrize("row", INT8_ROWS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("depth", [12, 8192])
def test_worst_case_operands_do_not_saturate(row, sign, depth):
    x, weight = torch.full((7, depth), 255, dtype=torch.uint8), rounded(ISAS[row], torch.full((20, depth), 1.0 * sign))
    result = check_int8(compute.linear, x, weight, None, SUM, [], zero_point=0, isa=ISAS[row], tolerance=1e-4)
    assert (result == int(weight[0, 0]) * 255 * depth).all()


@pytest.mark.parametrize("row", ["avx512", "avx2"])
@pytest.mark.parametrize("depth", [16, 18, 44, 100, 9000])
@pytest.mark.parametrize("transposed", [False, True])
def test_chained_sums_span_the_weights_that_were_rounded_together(row, depth, transposed):
    """Each sum's whole allowance is on one weight, so a sum over any other span would overflow."""
    peaks = F.one_hot(torch.randint(8, (20, 3, -(-depth // 16), 2)), 8).unflatten(-1, (4, 2))
    weight = rounded(ISAS[row], peaks.transpose(3, 4).flatten(2)[..., :depth].transpose(1, 2).float())
    assert int8_dot(ISAS[row], depth).chain == 4
    assert weight.max() == 120
    x, geometry = torch.full((1, depth, 9), 255, dtype=torch.uint8), ConvGeometry((2,), (1,), (1,), (1,), 1, transposed)
    check_int8(compute.conv, x, weight, None, SUM, [], geometry, zero_point=0, isa=ISAS[row], tolerance=1e-4)


@pytest.mark.parametrize(("depth", "size", "wrong"), [(4, 127, 2 * 32767), (16, 32, 2 * (8 * 32 * 255 - 65536))])
def test_weights_that_are_not_rounded_to_fit_would_overflow_without_vnni(depth, size, wrong):
    x, weight = torch.full((1, depth), 255, dtype=torch.uint8), torch.full((1, depth), size, dtype=torch.int8)
    expected = torch.tensor([[float(wrong)]])
    check(compute.linear, x, constant(weight), None, SUM, [], isa=ISAS["avx2"], expected=expected, tolerance=0)


@pytest.mark.parametrize("row", INT8_ROWS)
def test_requantisation_rounds_to_even_and_saturates(row):
    x, weight = torch.arange(256, dtype=torch.uint8).view(-1, 1), constant(torch.ones(19, 1, dtype=torch.int8))
    scale = constant(torch.tensor([0.5, -1.0, 1e30, 3.0] + [0.25] * 15))
    to_byte = Formula("byte", torch.uint8, (apply("fma", SUM, operand(1, F32), 0),))
    result = check_int8(compute.linear, x, weight, None, to_byte, [scale], zero_point=0, isa=ISAS[row])
    assert result[[1, 3, 5, 200], :4].tolist() == [[0, 0, 255, 3], [2, 0, 255, 9], [2, 0, 255, 15], [100, 0, 255, 255]]


@pytest.mark.parametrize("row", INT8_ROWS)
@pytest.mark.parametrize("columns", [19, 48, 64])
def test_requantisation_under_a_ceiling(row, columns):
    x, weight = torch.arange(256, dtype=torch.uint8).view(-1, 1), constant(torch.ones(columns, 1, dtype=torch.int8))
    ceiling = constant(torch.tensor([6.5, -3.0, 300.0, 1e20, torch.inf] + [7.5] * (columns - 5)))
    to_byte = Formula("byte", torch.uint8, (apply("at_most", SUM * SUM * SUM * 1000, operand(1, F32)),))
    result = check_int8(compute.linear, x, weight, None, to_byte, [ceiling], zero_point=0, isa=ISAS[row])
    assert result[[0, 255], :6].tolist() == [[0] * 6, [6, 0, 255, 255, 255, 8]]


@pytest.mark.parametrize("row", BF16_ROWS)
@FEW
@given(rows=EDGES, depth=st.one_of(EDGES, st.just(2600)), columns=EDGES)
def test_bf16_linear(row, rows, depth, columns):
    x, weight = torch.randn(rows, depth).bfloat16(), constant(torch.randn(columns, depth).bfloat16())
    with mock.patch.object(filters, "_WIDENED_ONCE", 0):
        outcome = check(compute.linear, x, weight, constant(torch.randn(columns)), SUM, [], isa=ISAS[row])
    uses_dot = has_bf16_dot(ISAS[row]) and depth % 2 == 0
    assert outcome.plan.placements[0].precision == ("bf16" if uses_dot else "bf16 widened")


@pytest.mark.parametrize(("depth", "stored"), [(256, F32), (257, torch.bfloat16)])
def test_only_few_bf16_weights_are_widened_as_they_are_packed(depth, stored):
    x, weight = torch.randn(7, depth), constant(torch.randn(256, depth).bfloat16())
    with mock.patch.object(filters, "pack_weights", wraps=filters.pack_weights) as pack:
        check(compute.linear, x, weight, None, SUM, [], isa=ISAS["avx2"])
    assert {call.args[1].dtype for call in pack.call_args_list} == {stored}


@pytest.mark.parametrize(("taps", "stride"), [(7, 2), (3, 1), (4, 4)])
def test_three_channels_take_the_bf16_dot_and_nan_spreads_no_further(taps, stride, monkeypatch):
    interleaved = set()
    monkeypatch.setattr(
        "torchweld._kernels.copy.Interleave", lambda *sizes: interleaved.add(sizes) or Interleave(*sizes)
    )
    x, weight = torch.randn(2, 3, 20, 21).bfloat16(), constant(torch.randn(24, 3, taps, taps).bfloat16())
    x[1, 0, 9, 12] = torch.nan
    geometry = ConvGeometry((stride,) * 2, (1, 1), (1, 0), (1, 0), 1, False)
    outcome = check(compute.conv, x, weight, None, SUM, [], geometry, isa=ISAS["avx512_bf16"])
    assert outcome.plan.placements[0].precision == "bf16"
    assert interleaved == {(3, 3 + taps % 2)}


@pytest.mark.parametrize("row", BF16_ROWS)
def test_sums_are_rounded_to_bf16_as_torch_does(row):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8 + 2**-20), 3.4e38, torch.inf, torch.nan, 0.0]
    x, weight = torch.tensor(ties).view(-1, 1), constant(torch.ones(70, 1))
    check(compute.linear, x, weight, None, SUM.to(torch.bfloat16), [], isa=ISAS[row], tolerance=0)


@pytest.mark.parametrize("row", BF16_ROWS)
@FEW
@given(case=convolutions())
def test_bf16_convolution(row, case):
    x, weight = torch.randn(case[0]).bfloat16(), constant(torch.randn(case[1]).bfloat16())
    outcome = check(compute.conv, x, weight, None, SUM, [], case[2], isa=ISAS[row])
    assert outcome.plan.placements[0].precision.startswith("bf16")


@pytest.mark.parametrize(
    ("row", "instruction"), [("avx512_bf16", "vdpbf16ps"), ("avx512_vnni", "vpdpbusd"), ("avx2", "vpmaddubsw")]
)
def test_the_real_instruction_is_chosen_and_no_sum_spills(row, instruction):
    isa = ISAS[row]
    shape = best_tile(isa, 512, BF16 if row == "avx512_bf16" else int8_dot(isa))
    assembly = assembly_of(Tile(shape.rows, shape.vectors, shape.dot), isa)
    assert assembly.count(instruction) >= shape.rows * shape.vectors
    assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)", assembly)


EPILOGUES = {
    "none": lambda total, other: total,
    "relu": lambda total, other: apply("at_least", total, 0),
    "gelu": lambda total, other: gelu(total),
    "silu": lambda total, other: total * apply("sigmoid", total),
    "tanh": lambda total, other: apply("tanh", total),
    "sum": lambda total, other: total + other,
    "sum and relu": lambda total, other: apply("at_least", total + other, 0),
}
LAYERS = {
    "linear": (compute.linear, (3, 5, 24), (20, 24), (3, 5, 20), ()),
    "conv1d": (compute.conv, (2, 8, 9), (20, 8, 3), (2, 20, 9), (ConvGeometry((1,), (2,), (2,), (2,), 1, False),)),
    "grouped conv2d": (
        *(compute.conv, (2, 8, 6, 7), (20, 4, 3, 3), (2, 20, 3, 4)),
        (ConvGeometry((2, 2), (1, 1), (1, 1), (1, 1), 2, False),),
    ),
}


@pytest.mark.parametrize("engine", ["native", "onednn", "aten"])
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_fused_layer_on_each_engine(engine, dtype, layer):
    if (engine, dtype) == ("onednn", torch.bfloat16) and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this CPU")
    operator, x_shape, weight_shape, result_shape, geometry = LAYERS[layer]
    options = {"isa": ISAS["avx2"], "engine": engine, "threads": (2,)}
    other, by_channel = torch.randn(result_shape), (20, *[1] * (len(weight_shape) - 2))
    for epilogue in EPILOGUES.values():
        if dtype == torch.int8:
            formula = epilogue(apply("fma", SUM, operand(2, F32), operand(3, F32)), operand(1, F32))
            operands = [other, constant(torch.rand(by_channel) * 1e-4), constant(torch.randn(by_channel))]
            args = *int8_operands(ISAS["avx2"], x_shape, weight_shape), None, formula, operands, *geometry
            check_int8(operator, *args, zero_point=128, **options)
        else:
            x, weight = torch.randn(x_shape).to(dtype), constant((torch.randn(weight_shape) / 5).to(dtype))
            x.view(-1)[7] = torch.nan
            formula, tolerance = epilogue(SUM, operand(1, F32)), 2e-5 if dtype == F32 else 2e-2
            check(
                operator,
                x,
                weight,
                constant(torch.randn(20)),
                formula,
                [other],
                *geometry,
                tolerance=tolerance,
                **options,
            )

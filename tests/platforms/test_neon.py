"""Each family of kernels in Arm's real instructions, under qemu. `make neon` runs all the kernel tests that way."""

import math

import pytest
import torch
from torch import nn

import torchweld
from tests.platforms.emulator import ARM_ROWS
from tests.support.bands import chains
from tests.support.harness import check, constant
from tests.support.precision import error
from tests.support.tensors import values, with_specials
from torchweld._codegen import isa as table
from torchweld._codegen.formats import FORMATS
from torchweld._codegen.formula import Formula, apply, operand
from torchweld._ir import compute
from torchweld._ir.compute import SUM, ConvGeometry, PoolGeometry
from torchweld._quant.rounding import searched

X = operand(0, torch.float32)


def _padded(groups=1):
    return ConvGeometry((1, 2), (1, 1), (1, 1), (1, 0), groups, False)


def _check_int8(isa, operator, x_shape, weight_shape, *geometry):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(0, 256, x_shape, dtype=torch.uint8, generator=generator)
    weight = torch.randint(-127, 128, weight_shape, dtype=torch.int8, generator=generator)
    x[0], weight[0], weight[1] = 255, 127, -127

    def set_zero_point(graph, _):
        graph.find_nodes(op="call_function", target=operator)[0].kwargs = {"zero_point": 128}

    args = x, constant(weight), None, SUM, [], *geometry
    check(operator, *args, expected=operator(*args, zero_point=128), prepare=set_zero_point, isa=isa, tolerance=0)


@pytest.mark.parametrize(("row", "core"), ARM_ROWS.items())
def test_each_core_gets_its_row(toolchain, monkeypatch, row, core):
    features = table.arm_features(toolchain.auxiliary_vector(core).__getitem__)
    monkeypatch.delenv("TORCHWELD_ISA", raising=False)
    monkeypatch.setattr(table, "_host_features", lambda: features)
    assert table.select_isa().name == row


def test_an_instruction_that_the_core_lacks_traps(emulated, monkeypatch):
    monkeypatch.setitem(ARM_ROWS, "neon_bf16", ARM_ROWS["neon_dot"])
    with pytest.raises(AssertionError, match="Illegal instruction"):
        _check_int8(emulated("neon_bf16"), compute.linear, (13, 70), (61, 70))


def test_fp32_convolution_with_an_epilogue(emulated):
    x, weight = with_specials(values(2, 18, 9, 11)), constant(values(31, 18, 3, 3))
    check(compute.conv, x, weight, constant(values(31)), apply("tanh", SUM), [], _padded(), isa=emulated("neon"))


@pytest.mark.parametrize(("row", "precision"), [("neon_bf16", "bf16"), ("neon", "bf16 widened")])
def test_bf16_linear(emulated, row, precision):
    x, weight = values(13, 70, dtype=torch.bfloat16), constant(values(61, 70, dtype=torch.bfloat16))
    x[2, 3], x[4, 69] = math.nan, math.inf
    outcome = check(compute.linear, x, weight, None, SUM, [], isa=emulated(row))
    assert outcome.plan.placements[0].precision == precision


@pytest.mark.parametrize("row", ARM_ROWS)
def test_int8_is_exact(emulated, row):
    _check_int8(emulated(row), compute.linear, (13, 70), (61, 70))
    _check_int8(emulated(row), compute.conv, (2, 21, 7, 9), (61, 21, 3, 3), _padded())
    _check_int8(emulated(row), compute.conv, (2, 39, 5, 7), (39, 1, 3, 3), _padded(39))


def test_depthwise(emulated):
    x, weight = with_specials(values(2, 19, 9, 11)), constant(values(19, 1, 3, 3))
    check(compute.conv, x, weight, constant(values(19)), SUM, [], _padded(19), isa=emulated("neon"))


def test_softmax_rows(emulated):
    grown, x = apply("exp", X - apply("amax", X)), values(300, 37)
    x[1, 36] = math.nan
    check(compute.map_reduce, grown / apply("sum", grown), [x], x.shape, (1,), False, isa=emulated("neon"))


def test_rows_call_the_c_library(emulated):
    check(compute.map_reduce, apply("atan", X), [values(37)], (37,), (), False, isa=emulated("neon"))


def test_conversions_saturate(emulated):
    x, isa = torch.tensor([0.5, 1.5, -2.9, 254.5, 3e9, -3e9, math.inf]), emulated("neon")
    check(compute.map_reduce, Formula("byte", torch.uint8, (X,)), [x], x.shape, (), False, isa=isa)
    as_on_arm = torch.tensor([0, 1, -2, 254, 2**31 - 1, -(2**31), 2**31 - 1], dtype=torch.int32)
    check(compute.map_reduce, X.to(torch.int32), [x], x.shape, (), False, isa=isa, expected=as_on_arm)


def test_attention(emulated):
    query, key, value = (values(2, 2, size, 18, seed=seed) for seed, size in enumerate((35, 37, 37)))
    check(compute.attention, query, key, value, values(35, 37), None, False, isa=emulated("neon"))


@pytest.mark.parametrize("kind", ["mean", "max"])
def test_pool(emulated, kind):
    x, geometry = with_specials(values(2, 17, 9, 9)), PoolGeometry((3, 3), (2, 2), (1, 1), (1, 1), False)
    check(compute.pool, x, kind, (5, 5), geometry, isa=emulated("neon"))


@torch.no_grad()
def test_a_model_runs_and_a_bad_index_raises(emulated, monkeypatch):
    monkeypatch.setattr("torchweld._api.isa_or_warn", lambda: emulated("neon_dot"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 18), nn.LayerNorm(18), nn.Linear(18, 16), nn.GELU()).eval()
    fast, tokens = torchweld.optimize(model), torch.arange(42).view(2, 21)
    assert error(fast(tokens), model(tokens)) < 1e-5
    report = torchweld.explain(fast)
    assert report.isa == "neon_dot" and report.steps and not report.fallbacks
    with pytest.raises(IndexError):
        fast(tokens + 9)


@pytest.mark.parametrize("row", ARM_ROWS)
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_weights_in_groups(emulated, row, format):
    x, rows = values(7, 150), searched(values(37, 150, seed=1), format, None, table.select_isa())
    x[2, 3] = math.inf
    check(compute.linear, x, constant(rows), None, SUM, [], 0, format, isa=emulated(row))


def test_attention_for_one_query(emulated):
    query, key, value = (values(2, heads, size, 18, seed=size + heads) for heads, size in ((6, 1), (2, 140), (2, 140)))
    check(compute.attention, query, key, value.flip(2), values(2, 1, 1, 140), None, False, isa=emulated("neon"))


@torch.no_grad()
def test_layers_run_in_bands(emulated, monkeypatch):
    monkeypatch.setattr("torchweld._api.isa_or_warn", lambda: emulated("neon"))
    model = nn.Sequential(nn.Conv2d(16, 18, 1), nn.Conv2d(18, 18, 3, padding=1, groups=18), nn.MaxPool2d(2)).eval()
    with chains(2) as found:
        assert error(torchweld.optimize(model)(x := values(1, 16, 40, 9)), model(x)) < 1e-5
    assert set(found) == {3}

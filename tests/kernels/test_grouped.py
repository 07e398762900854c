"""Weights that are rounded in groups: how they are rounded, and linear layers on them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import assert_same_bits, check, constant, thread_count
from tests.support.tensors import around, tensors, values
from torchweld._codegen.formats import FORMATS, INT4, INT8
from torchweld._codegen.formula import apply, operand
from torchweld._codegen.isa import ISAS, select_isa
from torchweld._ir import compute
from torchweld._ir.compute import SUM
from torchweld._ir.grouped import decoded_weights
from torchweld._quant.rounding import searched

formats = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def rounded(weight, format, importance=None):
    return searched(weight, format, importance, select_isa())


def error_of(weight, format, importance=None):
    return decoded_weights(rounded(weight, format, importance), format, weight.shape[1]) - weight


def linear(x, weight, format, bias=None, epilogue=SUM, operands=(), **options):
    rows = constant(rounded(weight, format))
    return check(compute.linear, x, rows, constant(bias), epilogue, list(operands), 0, format, **options)


@formats
@given(data=st.data(), rows=around(1, 4, 12), columns=around(1, 16, 64), depth=around(1, 32, 64, 192))
def test_linear(isa, format, data, rows, columns, depth):
    x, weight = data.draw(tensors(2, rows, depth)), data.draw(tensors(columns, depth))
    other = data.draw(tensors(2, rows, columns))
    epilogue = apply("tanh", SUM * 0.1) + operand(1, torch.float32)
    outcome = linear(x, weight, format, values(columns), epilogue, [other], isa=isa)
    assert [placed.precision for placed in outcome.plan.placements if placed.operators == ("linear",)] == [format.name]


@formats
def test_every_target_gives_the_same_bits(format):
    x, weight = values(7, 9000), values(40, 9000, seed=1)  # deep enough to be summed in blocks
    first, *others = (linear(x, weight, format, isa=isa, threads=(2,)).result for isa in ISAS.values())
    for other in others:
        assert_same_bits(other, first)
    for isa in ISAS.values():
        assert torch.equal(searched(weight, format, None, isa), rounded(weight, format))


@formats
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, -1)])
def test_the_largest_products_do_not_saturate(isa, format, signs):
    x, weight = torch.full((5, 128), 3.0 * signs[0]), torch.full((17, 128), 15.0 * signs[1])
    linear(x, weight, format, isa=isa, expected=x @ weight.T)


@pytest.mark.parametrize("sign", [1, -1])
def test_no_pair_of_inputs_saturates(isa, sign):
    shares = torch.linspace(0, 1, 253)[:, None]  # each row splits one sum otherwise, with every tie in rounding
    x, weight = sign * torch.cat([shares, 1 - shares], 1).repeat(1, 32), torch.ones(17, 64)
    result = linear(x, weight, INT8, isa=isa).result
    torch.testing.assert_close(result, x @ weight.T, rtol=1 / 125, atol=0)


@formats
@pytest.mark.parametrize("size", [1.7e38, -3.3e38])
def test_huge_finite_inputs_give_finite_results(isa, format, size):
    x, weight = torch.full((3, 64), size), torch.full((17, 64), 15 / 2**14)
    torch.testing.assert_close(linear(x, weight, format, isa=isa).result, x @ weight.T, rtol=0.01, atol=0)


@formats
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_reach_their_own_outputs_alone(isa, format, bad):
    x, weight = values(5, 100), values(20, 100, seed=1)
    x[1, 99], weight[3, 40] = bad, bad
    assert torch.equal(linear(x, weight, format, isa=isa).result.isnan(), ~(x @ weight.T).isfinite())


@formats
def test_bf16_on_both_sides(isa, format):
    x, weight = values(3, 70, dtype=torch.bfloat16), values(20, 70, seed=1, dtype=torch.bfloat16)
    assert torch.equal(rounded(weight, format), rounded(weight.float(), format))
    linear(x, weight, format, epilogue=SUM.to(torch.bfloat16), isa=isa)


@pytest.mark.parametrize(("format", "bound"), [(INT8, 0.0065), (INT4, 0.082)], ids=FORMATS)
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
def test_the_error_of_rounding_normal_weights(format, bound, size):
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    assert (error_of(weight * size, format) / size).norm() / weight.norm() < bound


@formats
def test_zeros_stay_exact(format):
    weight = values(8, 128) * (values(8, 128, seed=1) > 0)
    weight[2] = 0
    assert not error_of(weight, format)[weight == 0].any()


def test_important_columns_lose_less():
    weight, importance = values(256, 128), torch.ones(128)
    importance[::16] = 100
    assert error_of(weight, INT4, importance)[:, ::16].norm() < 0.85 * error_of(weight, INT4)[:, ::16].norm()


@formats
def test_rounding_does_not_follow_the_threads_or_the_layout(format):
    weight = values(300, 200)
    with thread_count(3):
        assert torch.equal(rounded(weight.T.contiguous().T, format), rounded(weight, format))

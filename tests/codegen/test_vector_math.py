import math

import pytest
import torch

from tests.support.harness import check, run
from tests.support.tensors import values
from torchweld._codegen.formula import apply, operand
from torchweld._ir import compute
from torchweld._ir.graph import Spec

RELATIVE_ERRORS = dict.fromkeys(("exp", "log", "log2", "log10", "log1p", "sigmoid", "sin", "cos"), 3e-7)
RELATIVE_ERRORS |= dict.fromkeys(("expm1", "tanh", "erf"), 7e-7)
_TINY = torch.finfo(torch.float32).tiny


def _arguments():
    """Floats of every exponent, a fine grid where the functions bend, and the special values."""
    everywhere = torch.arange(-(1 << 31), 1 << 31, 40009).int().view(torch.float32)
    edges = torch.tensor([0.0, math.inf, math.nan, 1, 88.72, 88.73, 87.3, 103.9, 104.1, 20, 1e6, _TINY, 1e-45])
    return torch.cat([everywhere, torch.linspace(-12, 12, 50001), torch.arange(999) * (math.pi / 2), edges, -edges])


@pytest.mark.parametrize("name", RELATIVE_ERRORS)
def test_against_float64(isa, name):
    x = _arguments()
    args = (apply(name, operand(0, torch.float32)), [x], x.shape, (), False)
    actual = run(compute.map_reduce, *args, spec=Spec(tuple(x.shape), x.dtype), isa=isa).result
    expected = getattr(torch, name)(x.double()).float()
    if name == "sigmoid":  # torch's is zero where its exp overflows
        expected[x.sigmoid() == 0] = 0
    floor = 1e-13 if name in ("sin", "cos") else 3e-45  # pi has only float64's digits
    torch.testing.assert_close(actual, expected, rtol=RELATIVE_ERRORS[name], atol=floor, equal_nan=True)
    assert torch.equal(actual[x == 0].signbit(), expected[x == 0].signbit())


def test_the_normal_distribution_is_near_and_reaches_its_limits(isa):
    x = _arguments()
    args = (apply("normal_cdf", operand(0, torch.float32)), [x], x.shape, (), False)
    actual = run(compute.map_reduce, *args, spec=Spec(tuple(x.shape), x.dtype), isa=isa).result
    torch.testing.assert_close(actual, torch.special.ndtr(x.double()).float(), rtol=0, atol=2e-7, equal_nan=True)
    assert torch.equal(actual[x.abs() > 12], (x[x.abs() > 12] > 0).float())


def test_tanh_is_rounded_to_nearest_where_it_saturates(isa):
    x = torch.linspace(7, 10, 301)
    args = (apply("tanh", operand(0, torch.float32)), [x], x.shape, (), False)
    actual = run(compute.map_reduce, *args, spec=Spec(tuple(x.shape), x.dtype), isa=isa).result
    assert torch.equal(actual, x.double().tanh().float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_norm_in_float64(isa, dtype, axis):
    x, wide = values(19, 21, dtype=dtype), operand(0, dtype).to(torch.float64)
    formula = apply("sqrt", apply("sum", wide * wide)).to(dtype)
    check(compute.map_reduce, formula, [x], x.shape, (axis,), True, isa=isa, threads=(1,))

"""Statistics of tiny and huge values, and the tails of activations."""

import math

import pytest
import torch
import torch.nn.functional as F

import torchweld
from tests.support.modules import Function, compare, optimized
from tests.support.tensors import values

X = values(4, 6, 40)


def _assert_close_in_ratio(function, *inputs):
    """However small a result is, its leading digits must be eager's. Gives the report."""
    fast = optimized(function)
    with torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(fast(x), function(x), rtol=1e-4, atol=3e-45, equal_nan=True)
    return torchweld.explain(fast)


def _is_all_native(report):
    return {step.engine for step in report.steps} == {"native"} and not report.fallbacks


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x / x.std(), x.std(1), x.std(-1, keepdim=True), x.bfloat16().float().var(-1)),
        lambda x: (torch.std_mean(x.abs(), -1), torch.var_mean(x.abs(), 1), x.var(-1).sqrt()),
        lambda x: (x.norm(dim=-1), F.normalize(x, dim=1), x[:, :1].norm(dim=1), F.rms_norm(x, (40,))),
    ],
)
def test_statistics_of_tiny_and_huge_values(function):
    assert _is_all_native(_assert_close_in_ratio(function, *(X * scale for scale in (1, 1e-30, 1e-12, 1e20, 1e30))))


@torch.no_grad()
def test_a_deviation_stays_whole_where_aten_computes_it():
    fast = torchweld.optimize(Function(lambda x: x.std(-1)).eval(), engine="aten")
    torch.testing.assert_close(fast(X * 1e20), (X * 1e20).std(-1))


def test_deviations_in_half_dtypes_and_of_one_value():
    def function(x):
        return x.bfloat16().std(1), torch.std_mean(x.half(), (0, 2), keepdim=True), x[:1].std(0, correction=0)

    compare(function, X, then=[(values(3, 5, 7) * 100,)])


@pytest.mark.parametrize("place", [0, 17, 39])
def test_the_mean_beside_a_variance_follows_eager_past_an_infinity(place):
    x = X.clone()
    x[1, 2, place] = math.inf
    compare(lambda x: torch.var_mean(x, -1), X, then=[(x,)])


@pytest.mark.parametrize(
    "norm", [lambda x: F.layer_norm(x, (40,)), lambda x: F.group_norm(x, 2), lambda x: F.instance_norm(x)]
)
@torch.no_grad()
def test_a_norm_whose_squares_may_overflow_runs_in_eager(norm):
    fast = optimized(norm)
    for scale in (1, 1e-23, 1e12):
        torch.testing.assert_close(fast(X * scale), norm(X * scale))
    assert _is_all_native(torchweld.explain(fast))
    for scale in (1e19, 1e30):
        torch.testing.assert_close(fast(X * scale), norm(X * scale), rtol=0, atol=0, equal_nan=True)
    assert "a norm met huge values" in " ".join(str(torchweld.explain(fast)).split())


def test_the_tails_of_activations():
    def function(x):
        return x.sigmoid().log(), F.silu(x), F.logsigmoid(x), F.softplus(x), x.exp().log(), x.expm1(), x.tanh()

    tail = torch.cat([torch.linspace(2, 90, 177), torch.tensor([200, 1e30, math.inf])])
    assert _is_all_native(_assert_close_in_ratio(function, torch.cat([-tail, tail])))

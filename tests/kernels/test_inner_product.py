"""Winograd's inner product must be as exact as the plain sum, or leave the work to that."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran
from tests.support.harness import assert_same_bits, check, constant, run
from tests.support.precision import error
from tests.support.tensors import around, broadcasting_to, tensors, values
from torchweld._backends.native import inner_product
from torchweld._codegen.formula import apply, operand
from torchweld._codegen.isa import ISAS
from torchweld._ir import compute
from torchweld._ir.compute import SUM, ConvGeometry
from torchweld._ir.graph import Spec
from torchweld._kernels.inner_product import ScaleRows
from torchweld._runtime.program import Program

RESIDUAL = apply("at_least", SUM + operand(1, torch.float32), 0)
COLUMNS, DEPTH = 288, 200


@pytest.fixture(autouse=True, scope="module")
def isa():
    """On any CPU: one that lacks the instructions runs their portable definitions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inner_product, "has_spare_adders", lambda isa: True)
        patch.setattr(inner_product, "_LARGE", 1 << 15)
        patch.setattr("torchweld._api.isa_or_warn", lambda: ISAS["avx512"])
        yield ISAS["avx512"]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


@pytest.fixture
def both_ways(isa, kernels, monkeypatch):
    """Gives the result, the plain kernel's, and whether the inner product ran."""

    def results(x, weight):
        args, spec = (x, constant(weight), None, SUM, []), Spec((len(x), len(weight)), torch.float32)
        kernels.clear()
        ours, has_run = run(compute.linear, *args, spec=spec, isa=isa, threads=3).result, ScaleRows in kernels
        with monkeypatch.context() as patch:
            patch.setattr(inner_product, "has_spare_adders", lambda isa: False)
            return ours, run(compute.linear, *args, spec=spec, isa=isa).result, has_run

    return results


@given(data=st.data(), rows=around(1, 7, 17), columns=st.integers(256, 300), depth=st.integers(128, 200))
def test_sizes_and_layouts(isa, kernels, data, rows, columns, depth):
    x, other = data.draw(tensors(2, rows, depth)), data.draw(broadcasting_to(2, rows, columns))
    weight, bias = constant(normal(columns, depth)), data.draw(st.sampled_from([None, values(columns)]))
    bias = data.draw(st.sampled_from([bias, constant(bias)]))
    kernels.clear()
    check(compute.linear, x, weight, bias, RESIDUAL, [other], isa=isa)
    assert ScaleRows in kernels


def test_a_long_sum_is_cut_into_blocks(isa, kernels):
    x = normal(40, 5003)
    x[5], x[20, 4000] = 0, 1e6
    check(compute.linear, x, constant(normal(257, 5003)), None, SUM, [], isa=isa, threads=(1, 2, 16))
    assert ScaleRows in kernels


@pytest.mark.parametrize(("stride", "padding", "has_run"), [(1, 0, True), (2, 0, True), (1, 1, False)])
def test_a_convolution_of_one_tap(isa, kernels, stride, padding, has_run):
    geometry = ConvGeometry((stride, 1), (1, 1), (padding, 0), (0, 0), 1, False)
    x, other = values(2, 130, 5, 6), values(260, 1, 6)
    check(
        compute.conv, x, constant(normal(260, 130, 1, 1)), constant(values(260)), RESIDUAL, [other], geometry, isa=isa
    )
    assert (ScaleRows in kernels) == has_run


@pytest.mark.parametrize(("rows", "has_run"), [(4, False), (128, True)])
def test_a_small_layer_needs_many_rows(both_ways, monkeypatch, rows, has_run):
    monkeypatch.setattr(inner_product, "_LARGE", COLUMNS * DEPTH + 1)
    assert both_ways(normal(rows, DEPTH), normal(COLUMNS, DEPTH))[2] == has_run


def _decades(count):
    return 10 ** torch.linspace(-6, 6, count)


ORDINARY = {
    "normal": lambda x, w: (x, w),
    "positive inputs": lambda x, w: (x.abs() + 3, w),
    "positive weights": lambda x, w: (x, w.abs() + 1),
    "sparse inputs": lambda x, w: ((x - 1).relu(), w),
    "heavy tails": lambda x, w: (x**3, w * w.abs() ** 0.2),
    "rows of many sizes": lambda x, w: (x * _decades(len(x))[:, None] ** 2, w),
    "inputs in many units": lambda x, w: (x * _decades(DEPTH), w / _decades(DEPTH)),
    "inputs that are nearly ignored": lambda x, w: (x, w * _decades(DEPTH)),
    "outputs in many units": lambda x, w: (x, w * _decades(COLUMNS)[:, None]),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_each_row_and_column_is_about_as_exact_as_the_plain_sum(both_ways, kind):
    x, weight = ORDINARY[kind](normal(64, DEPTH), normal(COLUMNS, DEPTH))
    (ours, plain, has_run), exact = both_ways(x, weight), x.double() @ weight.double().T
    units = x.double().square() @ weight.double().square().T
    for axis in (0, 1):
        mine, usual = (((each - exact).square() / units).mean(axis).sqrt().max() for each in (ours, plain))
        assert mine < 10 * usual
    assert has_run


def test_uneven_rows_get_the_plain_sums_bits_and_spare_their_neighbours(both_ways):
    x, weight = normal(40, DEPTH), normal(COLUMNS, DEPTH)
    weight[3, :11] = 0
    before, _, _ = both_ways(x, weight)
    x[0], x[2], x[4, 7], x[6, 8], x[8, :2], x[10, :11] = 0, torch.eye(DEPTH)[9], math.nan, -math.inf, math.inf, -99999
    x[12, 1], x[14], x[16], x[24:] = 9.97e36, x[14] * 1e30, x[16] * 1e-30, torch.eye(DEPTH)[:16]
    ours, plain, has_run = both_ways(x, weight)
    for uneven in (slice(0, 17, 2), slice(24, None)):
        assert_same_bits(ours[uneven], plain[uneven])
    assert torch.equal(ours[1:24:2], before[1:24:2])
    assert has_run
    assert not torch.equal(ours[1], plain[1])


@pytest.mark.parametrize("kind", ["no-data columns", "1 / f", "slighted"])
def test_a_long_row_whose_size_lies_in_few_neighbours(both_ways, kind):
    x, weight = normal(8, 12000), normal(256, 12000)
    weight[0, :200] = 0
    if kind == "1 / f":
        x = (1 + x.abs()) / torch.arange(1, 12001)
    else:
        x[:, : 16 if kind == "no-data columns" else 200] = -9999
    ours, plain, has_run = both_ways(x, weight)
    assert_same_bits(ours, plain)
    assert has_run


@given(depth=st.sampled_from([200, 3072]), share=st.floats(-2.3, -0.2), slight=st.floats(-3, 0), size=st.floats(0, 4))
def test_an_output_that_slights_the_largest_inputs_keeps_the_promised_error(isa, depth, share, slight, size):
    x, weight, count = normal(16, depth), normal(256, depth), round(depth * 10**share)
    x[:, :count] *= 10**size
    weight[0, :count] *= 10**slight
    ours = run(compute.linear, x, constant(weight), None, SUM, [], spec=Spec((16, 256), torch.float32), isa=isa).result
    assert error(ours[:, 0].double(), x.double() @ weight[0].double()) < 1e-4


def test_dead_inputs_and_outputs_stay_exact(both_ways):
    x, weight = normal(9, DEPTH), normal(COLUMNS, DEPTH)
    weight[40:70], weight[:, 100:140] = 0, 0
    before, _, _ = both_ways(x, weight)
    x[:8, 100:140], x[8, 100] = 1e30, math.inf
    ours, _, has_run = both_ways(x, weight)
    assert torch.equal(ours[:8], before[:8])
    assert ours[:8, 40:70].view(torch.int32).eq(0).all()
    assert ours[8].isnan().all()
    assert has_run


def _with(weight, place, value):
    weight[place] = value
    return weight


STRUCTURED = {
    "zeros": torch.zeros_like,
    "triangular": torch.tril,
    "pruned": lambda w: w * (w.abs() > 0.2),
    "nearly the identity": lambda w: torch.eye(COLUMNS, DEPTH) + 1e-4 * w,
    "signs": torch.sign,
    "whole numbers in one output": lambda w: _with(w, 7, torch.arange(1.0, DEPTH + 1)),
    "one output ignores many inputs": lambda w: _with(w, (5, slice(15)), 0),
    "a narrow head for inputs in large units": lambda w: _with(w, (slice(2), slice(30)), w[:2, :30] * 1e-3),
    "squares that underflow": lambda w: _with(w, 9, w[9] * 1e-30),
    "an input's squares underflow": lambda w: _with(w, (slice(None), 9), 1e-30),
    "huge": lambda w: _with(w, (1, 1), 1e25),
    "infinite": lambda w: _with(w, (1, 1), math.inf),
    "NaN": lambda w: _with(w, (1, 1), math.nan),
}


@pytest.mark.parametrize("kind", STRUCTURED)
def test_structured_weights_keep_the_plain_sum(both_ways, kind):
    ours, plain, has_run = both_ways(normal(9, DEPTH), STRUCTURED[kind](normal(COLUMNS, DEPTH)))
    assert_same_bits(ours, plain)
    assert not has_run


@torch.no_grad()
def test_the_choice_follows_each_layers_present_weights(monkeypatch):
    launches, run_program = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, x: launches.append(len(self.tasks())) or run_program(self, x))
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3))).eval()
    fast, dense = torchweld.optimize(model), model[1].weight.clone()
    for weight, count in ((dense, 3), (dense.tril(), 2), (dense * 3, 3)):
        model[1].weight.copy_(weight)
        for rows in (5, 9, 30):
            assert error(fast(x := normal(rows, 256)), model(x)) < 2e-6
            assert launches[-1] == 3 + count
    assert_only_kernels_ran(fast)

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.kernels.test_convolution import windows
from tests.support.harness import check
from tests.support.modules import compare
from tests.support.tensors import around, tensors, values
from torchweld._codegen.formula import apply, operand
from torchweld._ir import compute, gradients
from torchweld._ir.compute import SUM, ConvGeometry, PoolGeometry
from torchweld._kernels.transpose import Transpose
from torchweld._kernels.weight_grad import WeightGrad

aten = torch.ops.aten


def _check_filter_gradient(data, isa, groups, depth, columns):
    space, taps, *window = data.draw(windows(False))
    geometry = ConvGeometry(*window, groups, False)
    x = data.draw(tensors(data.draw(st.integers(1, 3)), groups * depth, *space))
    shape = compute.conv(x, values(groups * columns, depth, *taps), None, SUM, [], geometry).shape
    assume(all(shape))
    check(gradients.filter_gradient, x, data.draw(tensors(*shape)), taps, geometry, isa=isa)


@given(data=st.data(), groups=st.integers(1, 3), depth=around(2, 16), columns=around(1, 16, 64))
def test_filter_gradient(isa, data, groups, depth, columns):
    _check_filter_gradient(data, isa, groups, depth, columns)


@given(data=st.data(), channels=around(3, 16))
def test_depthwise_filter_gradient(isa, data, channels):
    _check_filter_gradient(data, isa, channels, 1, 1)


def test_many_pixels_are_summed_in_parts_that_ignore_the_threads(isa):
    geometry = ConvGeometry((1, 1), (1, 1), (1, 1), (1, 1), 1, False)
    check(gradients.filter_gradient, values(3, 20, 33, 35), values(3, 24, 33, 35), (3, 3), geometry, isa=isa)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(7, 5, 3), (70, 200, 130), (20, 2500, 17)])
def test_a_product_of_two_tall_matrices_needs_no_transposition(isa, kernels, rows, depth, columns):
    check(compute.linear, values(depth, rows).T, values(depth, columns).T, None, SUM, [], isa=isa)
    check(compute.matmul, values(2, depth, rows).mT, values(2, depth, columns), None, SUM, [], isa=isa)
    assert kernels.count(WeightGrad) == 4
    assert Transpose not in kernels


@pytest.mark.parametrize("shape", [(16, 16), (7, 9), (3, 70, 131), (2, 3, 33, 17)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_transposition(kernels, shape, dtype):
    compare(lambda x: x.mT.contiguous(), (values(*shape) * 100).to(dtype))
    assert kernels[0] is Transpose


@pytest.mark.parametrize("rows", [256, 1000])
def test_long_column_sums(isa, rows):
    x, centre = values(rows, 3, 21) + 5, values(3, 21)
    difference = operand(0, torch.float32) - operand(1, torch.float32)
    formula = apply("sqrt", apply("mean", difference * difference)) + operand(1, torch.float32)
    outcome = check(compute.map_reduce, formula, [x, centre], x.shape, (0,), True, isa=isa)
    (steps,) = (place.steps for place in outcome.plan.placements if place.node.target is compute.map_reduce)
    assert steps.stop - steps.start > 1


@given(data=st.data(), kind=st.sampled_from(["mean", "argmax"]), adaptive=st.booleans(), channels=around(1, 16))
def test_unpool(isa, data, kind, adaptive, channels):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    size, taps = pair(7, 10), pair(2, 3)
    dilation = pair(1, 2) if kind == "argmax" else (1, 1)
    flags = data.draw(st.tuples(st.booleans(), st.booleans()))
    geometry = None if adaptive else PoolGeometry(taps, pair(1, 4), pair(0, 1), dilation, *flags)
    pooled = compute.pool(values(2, channels, *size), kind, pair(1, 12) if adaptive else size, geometry)
    places = pooled if kind == "argmax" else None
    check(gradients.unpool, data.draw(tensors(*pooled.shape)), places, size, geometry, isa=isa)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("groups", "channels"), [(1, 18), (2, 6), (6, 6)])
def test_convolution_backward(transposed, groups, channels):
    x, weight = values(2, channels, 9, 8), values(channels, channels // groups, 3, 2)
    settings = (2, 3), (1, 0), (1, 2), transposed, (int(transposed), 0), groups
    gradient = values(*aten.convolution(x, weight, None, *settings).shape)
    compare(
        lambda *tensors: aten.convolution_backward(*tensors, [channels], *settings, [True] * 3), gradient, x, weight
    )


@pytest.mark.parametrize("taps", [(5,), (3, 2)])
def test_few_pixels_are_unfolded_and_changing_weights_stay_in_place(isa, kernels, taps):
    geometry = ConvGeometry(*[(each,) * len(taps) for each in (2, 2, 2, 1)], 1, False)
    x, weight = values(2, 5, *[9] * len(taps)), values(70, 5, *taps)
    outcome = check(compute.conv, x, weight, None, apply("at_least", SUM, 0), [], geometry, isa=isa)
    assert outcome.result.stride(1) == outcome.result.numel() // 70
    gradient = values(*outcome.result.shape).contiguous()
    assert check(gradients.filter_gradient, x, gradient, taps, geometry, isa=isa).result.is_contiguous()

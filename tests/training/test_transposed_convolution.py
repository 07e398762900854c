import copy

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import torchweld
import torchweld.ipex
from tests.frontend.parity import assert_only_kernels_ran, assert_same
from torchweld.testing import check_gradients

KINDS = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


@st.composite
def cases(draw, rank):
    stride, padding, taps = draw(st.integers(1, 2)), draw(st.integers(0, 3)), draw(st.integers(1, 5))
    groups, dilation = draw(st.sampled_from([1, 1, 2])), draw(st.integers(1, 2))
    channels = [groups * draw(st.integers(1, 8 // groups)) for _ in range(2)]
    sizes = [draw(st.integers(7, 10)) for _ in range(rank)]
    assume((min(sizes) - 1) * stride + (taps - 1) * dilation >= 2 * padding)
    torch.manual_seed(0)
    settings = taps, stride, padding, draw(st.integers(0, stride - 1)), groups, draw(st.booleans()), dilation
    layer = KINDS[rank](*channels, *settings).train(draw(st.booleans()))
    return layer, torch.randn(draw(st.integers(1, 3)), channels[0], *sizes, requires_grad=draw(st.booleans()))


def _step(layer, x):
    x = x.detach().requires_grad_(x.requires_grad)
    layer.zero_grad()
    result = layer(x)
    result.backward(torch.arange(result.numel()).view(result.shape).sin().to(result.device))
    found = [result.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]
    return [None if each is None else each.cpu().contiguous() for each in found]


@pytest.mark.parametrize("rank", KINDS)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_values_and_gradients_are_the_cpus(rank, data):
    layer, x = data.draw(cases(rank))
    expected, fast = _step(layer, x), torchweld.optimize(layer)
    assert_same(_step(fast, x), expected)
    assert_same(_step(copy.deepcopy(layer).to("dpcpp"), x.to("dpcpp")), expected)
    assert_only_kernels_ran(fast)
    shapes = [step.shape for step in torchweld.explain(fast).steps if step.operators == ("convolution_backward",)]
    assert len(shapes) == x.requires_grad + len(list(layer.parameters()))


@pytest.mark.parametrize("rank", KINDS)
@settings(max_examples=settings().max_examples // 12)
@given(data=st.data())
def test_gradients_are_finite_differences(rank, data):
    """The layer is linear in each of its tensors, so one difference along a random direction is exact."""
    layer, x = data.draw(cases(rank))
    fast, x = torchweld.optimize(layer), x.requires_grad_()
    weights = torch.randn_like(layer(x))
    for source, gradient in zip(
        (x, *fast.parameters()), torch.autograd.grad(fast(x), [x, *fast.parameters()], weights)
    ):
        direction = torch.randn_like(source)
        with torch.no_grad():
            before = layer(x)
            source += direction
            terms = (layer(x) - before).double() * weights
            source -= direction
        assert abs(terms.sum() - (gradient * direction).sum()) <= 1e-5 * terms.abs().sum() + 1e-5
    assert_only_kernels_ran(fast)


def test_the_check_for_users_agrees():
    inputs = [torch.randn(1, 4, 7), torch.randn(4, 2, 3), torch.randn(4)]
    check_gradients(lambda x, w, b: torch.conv_transpose1d(x, w, b, 2, 1, 1, 2), [t.requires_grad_() for t in inputs])

"""Training on the device: which convolutions run generated kernels, and only for the gradients that are needed."""

import copy

import pytest
import torch
from torch import nn

import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, assert_agrees
from torchweld._codegen.dots import has_bf16_dot
from torchweld._codegen.isa import select_isa
from torchweld._ir import compute, gradients
from torchweld.ipex._device import layers, lowered

LAYERS = {
    "1-D": (lambda: nn.ConvTranspose1d(6, 4, 4, 2, 1), (2, 6, 9)),
    "2-D": (lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2, dilation=2), (2, 6, 7, 8)),
    "3-D": (lambda: nn.ConvTranspose3d(6, 4, 2, 2, bias=False), (1, 6, 3, 4, 5)),
}


@pytest.fixture
def computed(monkeypatch):
    """The fused operators of each plan that is used. The CPU's kernels are out of reach."""
    seen, plan_for = [], lowered.Executable.plan_for

    def spy(*args):
        plan = plan_for(*args)
        seen.append({step.node.target for step in plan.placements if step.operators != ("copy",)})
        return plan

    monkeypatch.setattr(lowered.Executable, "plan_for", spy)
    monkeypatch.delattr(layers, "plain_kernel")
    return seen


def gradients_of(layer, x, needs_gradient=True):
    x = x.detach().requires_grad_(needs_gradient)
    result = layer(x)
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return result, *torch.autograd.grad(result.square().sum(), leaves)


@pytest.mark.parametrize("name", LAYERS)
def test_a_transposed_convolution_follows_its_changing_weights(name, computed):
    layer, x = LAYERS[name][0](), torch.randn(LAYERS[name][1])
    twin = copy.deepcopy(layer).to(DEVICE)
    for _ in range(3):
        for pair in zip(gradients_of(twin, x.to(DEVICE)), gradients_of(layer, x), strict=True):
            assert_agrees(*pair)
        for each in (layer, twin):
            each.weight.data.mul_(-1.5).add_(0.1)
    assert [gradients.filter_gradient in each for each in computed] == [False, True] * 3


@pytest.mark.parametrize(
    ("needed", "operator"),
    [("input", compute.conv), ("weight", gradients.filter_gradient), ("bias", compute.map_reduce)],
)
def test_a_gradient_that_nobody_needs_is_not_computed(needed, operator, computed):
    layer, x = LAYERS["1-D"][0](), torch.randn(LAYERS["1-D"][1])
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name == needed)
    twin = copy.deepcopy(layer).to(DEVICE)
    result, expected = (gradients_of(*pair, needed == "input")[1] for pair in ((twin, x.to(DEVICE)), (layer, x)))
    assert_agrees(result, expected)
    assert computed == [{compute.conv}, {operator}]


def test_under_automatic_bf16_a_plain_convolution_does_too(computed):
    layer, x = nn.Conv2d(6, 4, 3, 2, 1), torch.randn(2, 6, 7, 8)
    with ipex.AutoMixPrecision(ipex.AmpConf(torch.bfloat16), "training"):
        results = gradients_of(copy.deepcopy(layer).to(DEVICE), x.to(DEVICE))
    for pair in zip(results, gradients_of(layer, x), strict=True):
        assert_agrees(*pair, bound=0.04)
    rounding = {compute.map_reduce} if has_bf16_dot(select_isa()) else set()  # of the input
    assert computed == [{compute.conv, *rounding}, {compute.conv, gradients.filter_gradient, compute.map_reduce}]


def test_second_derivatives_agree():
    layer, x, results = LAYERS["1-D"][0](), torch.randn(LAYERS["1-D"][1]), []
    for device in (DEVICE, "cpu"):
        twin, leaf = copy.deepcopy(layer).to(device), x.to(device).requires_grad_()
        (slope,) = torch.autograd.grad(twin(leaf).square().sum(), leaf, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), twin.weight)
    assert_agrees(*results)

"""The accelerated operators against the CPU's, forward and backward."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, Net, assert_agrees, through_convolution

IMAGES, VOLUMES = (2, 6, 9, 10), (2, 6, 5, 6, 7)


def norm(layer, training):
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return layer.train(training)


def seeded_dropout(x):
    torch.manual_seed(1)
    return F.dropout(x, 0.3)


def pools():
    for axes, shape in ((2, IMAGES), (3, VOLUMES), (3, IMAGES)):
        for ceil in (False, True):
            yield getattr(nn, f"MaxPool{axes}d")(3, 2, 1, ceil_mode=ceil), shape
            for pad in (False, True):
                yield getattr(nn, f"AvgPool{axes}d")(3, 2, 1, ceil_mode=ceil, count_include_pad=pad), shape
        for kind, size in itertools.product(("Avg", "Max"), (1, 3)):
            yield getattr(nn, f"Adaptive{kind}Pool{axes}d")(size), shape


torch.manual_seed(0)
CONVOLUTIONS = [
    (nn.Conv1d(6, 4, 3), (2, 6, 9)),
    (nn.Conv2d(6, 8, 3, 2, 1), IMAGES),
    (nn.Conv2d(6, 6, 3, padding="same", dilation=2, groups=6, bias=False), IMAGES),
    (nn.Conv2d(6, 4, 3, groups=2), IMAGES[1:]),
    (nn.Conv3d(6, 4, 3, padding=1), VOLUMES),
    (nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), IMAGES),
    (nn.ConvTranspose2d(6, 4, 3, 1, 0, 1, dilation=2), IMAGES),
    (nn.ConvTranspose3d(6, 4, 2, 2, bias=False), VOLUMES),
]
# These meet an absolute bound.
STRICT = [
    *pools(),
    *((norm(nn.BatchNorm2d(6), training), IMAGES) for training in (False, True)),
    *((norm(nn.BatchNorm3d(6), training), VOLUMES) for training in (False, True)),
    *((layer, IMAGES) for layer in (nn.LayerNorm([9, 10]), nn.Linear(10, 3), nn.Linear(10, 3, bias=False))),
    *((nn.Softmax(axis), IMAGES) for axis in range(4)),
]
FUNCTIONS = {
    "add": lambda x: torch.add(x, x.flip(0), alpha=2) + 1,
    "add_": lambda x: (x * 2).add_(x),
    "mul": lambda x: x * x[:1, :, :1],
    "relu": torch.relu,
    "relu_": lambda x: x.clone().relu_(),
    "sigmoid": torch.sigmoid,
    "dropout": seeded_dropout,
    "mm": lambda x: x[0, 0] @ x[1, 1].t(),
    "bmm": lambda x: torch.bmm(x[0], x[1].mT),
    "addmm": lambda x: torch.addmm(x[0, 2, :, :9], x[0, 0], x[1, 1].t(), alpha=0.5, beta=2),
    "addbmm": lambda x: torch.addbmm(x[0, 2, :, :9], x[0], x[1].mT, alpha=0.5, beta=2),
    "baddbmm": lambda x: torch.baddbmm(x[0, :, :, :9], x[0], x[1].mT, alpha=0.5, beta=2),
    "cat": lambda x: torch.cat([x, x.relu()], 1),
    "split": lambda x: x.split(4, 1)[1] * 2,
    "transpose": lambda x: x.transpose(1, 3).relu(),
    "view": lambda x: x.view(12, -1) * 2,
    "reshape": lambda x: x.transpose(0, 2).reshape(9, -1),
    "clone": torch.clone,
}
modes = pytest.mark.parametrize("mode", ["plain", "held", "auto-dnnl off"])


def compare(module, shape, mode, scaled):
    """Gives the pairs of gradients."""
    ipex.enable_auto_dnnl(mode != "auto-dnnl off")
    x, runs = torch.randn(shape) * 10, []
    for device in (DEVICE, "cpu"):
        twin, leaf = copy.deepcopy(module).to(device), x.to(device).requires_grad_()
        result = twin(through_convolution(leaf) if mode == "held" else leaf)
        weights = torch.linspace(-1, 1, result.numel()).view(result.shape)
        result.backward(weights.to(device))
        runs.append((result, list(twin.buffers()), [tensor.grad for tensor in (leaf, *twin.parameters())]))
    (result, buffers, gradients), (expected, cpu_buffers, cpu_gradients) = runs
    assert result.stride() == expected.stride()
    for pair in zip((result, *buffers, *gradients), (expected, *cpu_buffers, *cpu_gradients)):
        assert_agrees(*pair, scaled=scaled)
    return zip(gradients, cpu_gradients)


@modes
@pytest.mark.parametrize(("layer", "shape"), CONVOLUTIONS, ids=str)
def test_convolution_gradients_agree_and_unless_transposed_are_bit_equal(layer, shape, mode):
    for gradient, expected in compare(layer, shape, mode, scaled=True):
        assert gradient.stride() == expected.stride()
        assert torch.equal(gradient.cpu(), expected) or (layer.transposed and mode != "auto-dnnl off")


@modes
@pytest.mark.parametrize(("layer", "shape"), STRICT, ids=str)
def test_layers_meet_an_absolute_bound(layer, shape, mode):
    compare(layer, shape, mode, scaled=False)


@modes
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_agree(name, mode):
    compare(Net(FUNCTIONS[name]), IMAGES, mode, scaled=True)


@pytest.mark.parametrize("op", [torch.addbmm, torch.baddbmm])
def test_products_write_to_a_held_out(op):
    a, b = torch.randn(3, 4, 5), torch.randn(3, 5, 6)
    expected = op(torch.ones(6), a, b, alpha=2, beta=0.5)
    out = through_convolution(torch.randn(3, 4, 6).to(DEVICE)).resize_(expected.shape)
    assert op(torch.ones(6).to(DEVICE), a.to(DEVICE), b.to(DEVICE), alpha=2, beta=0.5, out=out) is out
    assert_agrees(out, expected)


def test_max_pool_ties_pick_the_cpus_index():
    x = torch.randint(2, IMAGES).float()
    _, indices = F.max_pool2d(through_convolution(x.to(DEVICE)), 3, return_indices=True)
    assert torch.equal(indices.cpu(), F.max_pool2d(x, 3, return_indices=True)[1])


def test_backward_is_bit_equal_after_auto_dnnl_is_switched():
    layer, x = nn.Conv2d(6, 4, 3), torch.randn(IMAGES)
    twin = copy.deepcopy(layer).to(DEVICE)
    loss = twin(x.to(DEVICE)).sum()
    ipex.disable_auto_dnnl()
    loss.backward()
    layer(x).sum().backward()
    assert torch.equal(twin.weight.grad.cpu(), layer.weight.grad)

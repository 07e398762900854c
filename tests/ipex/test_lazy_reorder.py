"""Data stays in the kernels' layout until something needs it plain, and aliases never notice."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, Net, assert_agrees, through_convolution
from torchweld._device import layers
from torchweld._device.memory import Memory


def residual(x, first, norm, second):
    y = F.max_pool2d(norm(first(x)).relu_(), 2)
    z = second(y)
    z += y
    return F.avg_pool2d(torch.cat([F.relu(z + y), y * 2], 1), 2)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("dtype", "bound"), [(None, 1e-5), (torch.bfloat16, 0.04)])
def test_a_chain_is_reordered_once_and_only_when_read(dtype, bound, grad):
    model = Net(residual, nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)).eval()
    x = torch.randn(2, 3, 8, 8)
    expected, before = model(x), Memory.reorders
    with ipex.AutoMixPrecision(ipex.AmpConf(dtype)), torch.set_grad_enabled(grad):
        result = model.to(DEVICE)(x.to(DEVICE))
    alias = result.view(2, -1)
    assert (Memory.reorders, result.stride()) == (before, expected.stride())
    assert_agrees(result, expected, bound)
    assert_agrees(alias, expected.view(2, -1), bound)
    assert Memory.reorders == before + 1


def test_a_sum_into_a_plain_tensor_reorders_nothing():
    x = torch.randn(2, 4, 3, 3)
    total, before = x.to(DEVICE), Memory.reorders
    total += through_convolution(total)
    assert_agrees(total, 2 * x)
    assert Memory.reorders == before


def step_optimizer(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=0.1).step()


WRITES = {
    "optimizer": step_optimizer,
    "data": lambda layer: layer.weight.data.mul_(2),
    "view of data": lambda layer: layer.weight.data[0].zero_(),
    "out": lambda layer: torch.neg(layer.weight.data, out=layer.weight.data),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 3),
    "state dict": lambda layer: layer.load_state_dict({name: -t.cpu() for name, t in layer.state_dict().items()}),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_weights_are_packed_once_until_written(write, monkeypatch):
    packs, pack = [], layers._Packed
    monkeypatch.setattr(layers, "_Packed", lambda *args: packs.append(1) or pack(*args))
    layer, x = nn.Conv2d(3, 8, 3), torch.randn(2, 3, 6, 6)
    twin = copy.deepcopy(layer).to(DEVICE)
    for count in (1, 2):
        for batch in (x, x, x[:1]):
            assert_agrees(twin(batch.to(DEVICE)), layer(batch))
        assert len(packs) == count
        WRITES[write](layer), WRITES[write](twin)


def test_a_training_loop_does_not_pack_at_every_step(monkeypatch):
    layer, x = nn.Conv2d(3, 8, 3), torch.randn(2, 3, 6, 6)
    twin = copy.deepcopy(layer).to(DEVICE)
    twin(x.to(DEVICE))
    monkeypatch.delattr(layers, "_Packed")
    step_optimizer(layer), step_optimizer(twin)
    assert_agrees(twin(x.to(DEVICE)), layer(x))


@pytest.mark.parametrize("write", WRITES)
def test_a_scripted_module_sees_every_write(write):
    layer, x = nn.Conv2d(3, 8, 3).eval().to(DEVICE), torch.randn(2, 3, 6, 6).to(DEVICE)
    scripted = ipex.jit.script(layer)
    for _ in range(3):
        with torch.no_grad():
            assert_agrees(scripted(x), layer(x))
        WRITES[write](layer)

"""Data stays in the kernels' layout until something needs it plain, and aliases never notice."""

import copy
import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, Net, assert_agrees, through_convolution
from torchweld.ipex._device import layers
from torchweld.ipex._device.memory import Memory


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


def step_optimizer(layer, kind=torch.optim.SGD, **options):
    layer.weight.grad = torch.ones_like(layer.weight)
    kind([layer.weight], lr=0.1, **options).step()


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


WRITES = {
    "optimizer": step_optimizer,
    "fused SGD": lambda layer: step_optimizer(layer, fused=True),
    "fused Adam": lambda layer: step_optimizer(layer, torch.optim.AdamW, fused=True),
    "foreach": lambda layer: step_optimizer(layer, torch.optim.Adam, foreach=True),
    "inference mode": torch.inference_mode()(lambda layer: layer.weight.data.clamp_(min=0)),
    "element": lambda layer: layer.weight.data.__setitem__((1, 1, 1, 1), 9.0),
    "vector": lambda layer: nn.utils.vector_to_parameters(layer.weight.data.flatten() * 2, [layer.weight]),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "NumPy": lambda layer: floats_at(layer.weight.data_ptr(), 5).fill(3),
    "data": lambda layer: layer.weight.data.mul_(2),
    "view of data": lambda layer: layer.weight.data[0].zero_(),
    "out": lambda layer: torch.neg(layer.weight.data, out=layer.weight.data),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 3),
    "state dict": lambda layer: layer.load_state_dict({name: -t.cpu() for name, t in layer.state_dict().items()}),
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_weights_are_packed_once_until_written(write, monkeypatch):
    packs, pack = [], layers.PackedWeight
    monkeypatch.setattr(layers, "PackedWeight", lambda *args: packs.append(1) or pack(*args))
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
    monkeypatch.delattr(layers, "PackedWeight")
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


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@torch.inference_mode()
def test_a_model_that_was_built_in_inference_mode_sees_writes(dtype):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(4, 4)).eval()
    twin, x = copy.deepcopy(model).to(DEVICE), torch.randn(2, 3, 6, 6)
    for tensor in model.state_dict().values():
        tensor.add_(1)
        twin.load_state_dict(model.state_dict())
        with ipex.AutoMixPrecision(ipex.AmpConf(dtype)):
            assert_agrees(twin(x.to(DEVICE)), model(x), 0.02 if dtype else 1e-5)


ADDRESSES = {
    "tensor": lambda x: x.data_ptr(),
    "const": lambda x: x.const_data_ptr(),
    "view": lambda x: x[1:].data_ptr() - x[0].nbytes,
    "storage": lambda x: x.untyped_storage().data_ptr(),
    "typed storage": lambda x: x._typed_storage().data_ptr(),
}


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize(("dtype", "grad"), [(None, False), (None, True), (torch.bfloat16, False)])
def test_an_address_holds_the_plain_values_from_then_on(address, dtype, grad):
    x = torch.randint(-99, 99, (2, 4, 3, 3)).float()
    with ipex.AutoMixPrecision(ipex.AmpConf(dtype)), torch.set_grad_enabled(grad):
        y = through_convolution(x.to(DEVICE))
        values = torch.from_numpy(floats_at(ADDRESSES[address](y), y.numel())).view_as(x)
        assert torch.equal(values, x)
        y.relu_()
        assert torch.equal(values, x.relu())
        earlier = through_convolution(y)
        values.fill_(7)
        assert_agrees(earlier, x.relu(), 0)
        assert_agrees(y + y, torch.full_like(x, 14), 0)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@torch.no_grad()
def test_a_write_through_an_earlier_address_reaches_packed_weights(dtype):
    layer, x = nn.Conv2d(3, 8, 1, bias=False).to(DEVICE), torch.ones(1, 3, 2, 2).to(DEVICE)
    weights = floats_at(layer.weight.data_ptr(), 24)
    for value in (1.0, 2.0):
        weights.fill(value)
        with ipex.AutoMixPrecision(ipex.AmpConf(dtype)):
            assert_agrees(layer(x), torch.full((1, 8, 2, 2), 3 * value), 0)


@torch.no_grad()
def test_eager_layers_see_what_a_scripted_module_writes():
    layer, x = nn.Conv2d(3, 8, 3).to(DEVICE), torch.randn(2, 3, 6, 6).to(DEVICE)
    double = ipex.jit.script(lambda weight: weight.mul_(2).sum())
    for _ in range(3):
        assert_agrees(layer(x), F.conv2d(x.cpu(), layer.weight.cpu(), layer.bias.cpu()))
        double(layer.weight)

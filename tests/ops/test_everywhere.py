"""Both operators inside a model: under each way of compiling it, on the CPU and the device, forward and backward."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import torchweld
import torchweld.ipex as ipex
from torchweld import ops
from torchweld.ops._weight_norm import cpu

WAYS = {
    "eager": lambda module: module,
    "optimize": torchweld.optimize,
    "our backend": lambda module: torch.compile(module, backend="torchweld", fullgraph=True),
    "inductor": lambda module: torch.compile(module, backend="inductor", fullgraph=True),
}
everywhere = pytest.mark.parametrize(
    ("way", "device"), [(way, device) for way in WAYS for device in ("cpu", ipex.DEVICE)]
)


@pytest.fixture(autouse=True)
def seeded_with_fresh_dynamo():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def with_gradients(module, x, *rest):
    x = x.detach().requires_grad_()
    result = module(x, *rest)
    weights = torch.linspace(-1, 1, result.numel()).view(result.shape).to(result.device)
    return result, *torch.autograd.grad(result, (x, *module.parameters()), weights)


def assert_same(results, expected, device):
    assert {result.device.type for result in results} == {device}
    torch.testing.assert_close([result.cpu() for result in results], list(expected), rtol=1e-4, atol=1e-5)


@everywhere
def test_weight_norm(way, device, kernels_only, monkeypatch):
    stock, x = nn.ConvTranspose1d(4, 6, 4, 2).eval(), torch.randn(2, 4, 9)
    layer = ops.apply_weight_norm(copy.deepcopy(stock), dim=1).to(device)
    parametrizations.weight_norm(stock, dim=1)
    directions, program = set(), cpu._program
    monkeypatch.setattr(
        cpu, "_program", lambda direction, *rest: directions.add(direction) or program(direction, *rest)
    )
    compiled = WAYS[way](layer)
    for _ in range(2):
        with torch.no_grad():
            for each in (stock, layer):
                each.parametrizations.weight.original0[:, 1].mul_(2)
            assert_same([compiled(x.to(device))], [stock(x)], device)
    if way == "optimize":
        assert re.search(r"convolution +native", torchweld.explain(compiled).table())
    assert directions == {cpu.Forward}
    assert_same(with_gradients(compiled, x.to(device)), with_gradients(stock, x), device)
    assert directions == {cpu.Forward, cpu.Backward}


class Unpool(nn.Module):
    def forward(self, x, indices):
        return ops.max_unpool2d(x, indices, 2)


@everywhere
def test_max_unpool(way, device):
    x, indices = F.max_pool2d(torch.randn(2, 3, 6, 8), 2, return_indices=True)
    expected = with_gradients(nn.MaxUnpool2d(2), x, indices)
    compiled = WAYS[way](Unpool().eval())
    assert_same(with_gradients(compiled, x.to(device), indices.to(device)), expected, device)
    indices[0, 0, 0, 0] = 48
    with pytest.raises(RuntimeError, match="index 48 is outside its plane"):  # which only our operator says
        with_gradients(compiled, x.to(device), indices.to(device))

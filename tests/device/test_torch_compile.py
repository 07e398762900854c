import copy
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.modules import needs_torchscript
from torchweld.ipex import DEVICE

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(2, 4, 3), nn.Linear(16, 3)
        self.register_buffer("bias", torch.ones(3))

    def forward(self, x):
        return self.linear(self.conv(x).relu().flatten(1)) + torch.arange(3, device=x.device) * self.bias


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["torchweld", pytest.param("inductor", marks=needs_compiler)])
def test_forward_and_backward(backend):
    torch.manual_seed(0)
    reference, x = Model(), torch.randn(2, 2, 4, 4)
    model = copy.deepcopy(reference).to(DEVICE)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    actual, expected = compiled(x.to(DEVICE)), reference(x)
    assert actual.device.type == DEVICE
    assert_close(actual.cpu(), expected)
    actual.square().sum().backward()
    expected.square().sum().backward()
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in reference.parameters()])
    with torch.no_grad():
        assert_close(compiled(x.to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize("backend", ["torchweld", pytest.param("inductor", marks=needs_compiler)])
def test_a_size_that_varies_is_a_number(backend):
    compiled = torch.compile(lambda x: x * x.shape[0] + 0.5, backend=backend, dynamic=True)
    for size in (2, 3):
        assert compiled(torch.ones(size, device=DEVICE)).tolist() == [size + 0.5] * size


@needs_compiler
@pytest.mark.parametrize("place", ["cpu", DEVICE])
def test_inductor_writes_to_inputs(place):
    x = torch.ones(3, device=place)
    assert torch.compile(lambda x: x.add_(1) * 2)(x).tolist() == [4, 4, 4]
    assert x.tolist() == [2, 2, 2]


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_still_takes_cpu_modules():
    model, x = Model(), torch.randn(2, 2, 4, 4)
    for module in (torch.jit.script(model), torch.jit.trace(model, x)):
        assert isinstance(module, torch.jit.ScriptModule)
        assert_close(module(x), model(x))

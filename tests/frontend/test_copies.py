"""The optimized model is an ordinary module, and the original and torch stay as they were."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, assert_same_call


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2))
        self.eval()

    def forward(self, x, *, scale: float = 1.0):
        return self.layers(x) * scale


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_a_file])
@torch.no_grad()
def test_a_copy_is_optimized_and_has_its_own_weights(duplicate):
    model, x = Model(), torch.randn(3, 4)
    fast = torchweld.optimize(model)
    expected, twin = fast(x), duplicate(fast)
    model.layers[0].weight.zero_()
    assert_same(twin(x), expected)
    assert_only_kernels_ran(twin)


def test_optimizing_twice():
    model = Model()
    fast = torchweld.optimize(torchweld.optimize(model))
    assert_same_call(fast, model, torch.randn(3, 4))
    assert_only_kernels_ran(fast)


def test_the_original_is_left_alone():
    model = Model()
    model.lock = threading.Lock()
    before = [dict(vars(module)) for module in model.modules()]
    fast = torchweld.optimize(model)
    fast(torch.randn(3, 4))
    fast.train().layers.append(nn.ReLU())
    assert [vars(module) for module in model.modules()] == before
    assert len(model.layers) == 3
    assert type(fast) is Model
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)


def test_threads_call_at_once():
    model = Model()
    fast, inputs = torchweld.optimize(model), [torch.randn(1 + at % 3, 4) for at in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), list(map(model, inputs)))
    assert_only_kernels_ran(fast)


def test_importing_changes_nothing_in_torch():
    script = """
import sys, torch
owners = torch, torch.Tensor, torch.nn.Module, torch.nn.functional, torch.optim.Optimizer, torch.jit
before = [dict(vars(owner)) for owner in owners]
import torchweld
print([name for owner, old in zip(owners, before) for name in old if vars(owner)[name] is not old[name]])
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "False"]

"""Models and calls that are legal, but that few write."""

import collections
import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import torchweld
from tests.frontend.parity import (
    assert_kernels_ran,
    assert_only_kernels_ran,
    assert_same,
    assert_same_call,
    assert_same_error,
    both_entry_points,
    net,
)
from tests.support.modules import needs_torchscript

Pair = collections.namedtuple("Pair", "first second")


def factor_or_default(self, x):
    try:
        return torch.linalg.cholesky(self.fc(x)[:1, :1] * 0 + x[0, 0])
    except torch.linalg.LinAlgError:
        return x[:1, :1] * 0


def in_full_precision(self, x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        return self.fc(x)


FORWARDS = {
    "structures": lambda m, x: {"pair": Pair(m.fc(x), None), "rest": [1, "a", (x.dtype, x.shape)]},
    "one result twice": lambda m, x: [m.fc(x)] * 2,
    "a weight as a result": lambda m, x: (m.fc(x), m.fc.weight, m.table[1:]),
    "tensor of sizes": lambda m, x: m.fc(x) / torch.tensor([x.shape[0]]),
    "changed literal": lambda m, x: m.fc(x) * torch.tensor([1.0, 2, 3, 4]).mul_(2),
    "values of a buffer": lambda m, x: m.fc(x) * m.table.tolist()[1],
    "numpy": lambda m, x: m.fc(torch.from_numpy(np.tanh(x.numpy()))),
    "checkpoint": lambda m, x: checkpoint(m.fc, x, use_reentrant=False),
    "complex": lambda m, x: torch.fft.rfft(m.fc(x)).abs(),
    "sparse": lambda m, x: m.fc(torch.eye(len(x)).to_sparse() @ x),
    "cond": lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.fc(x).detach(),)),
    "vmap": lambda m, x: torch.vmap(m.fc)(x),
    "own modes": in_full_precision,
}


@both_entry_points
@pytest.mark.parametrize("name", FORWARDS)
def test_forward(name, entry):
    model = net(FORWARDS[name], fc=nn.Linear(4, 4), table=torch.arange(4.0))
    fast = entry(model)
    for rows, sign, gradients in ((2, 1, False), (3, -1, False), (2, -1, True)):
        with torch.set_grad_enabled(gradients):
            assert_same_call(fast, model, torch.rand(rows, 4) * sign)


@pytest.mark.parametrize(
    "prepare",
    [nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)],
    ids=["norm", "prune"],
)
@torch.no_grad()
def test_weights_that_a_hook_computes(prepare):
    model = nn.Sequential(prepare(nn.Linear(4, 4)), nn.ReLU()).eval()
    fast = torchweld.optimize(model)
    for _ in range(2):
        assert_same_call(fast, model, torch.randn(8, 4))
        model[0].weight_orig.add_(1)
    assert_only_kernels_ran(fast)


def test_weights_that_come_after_optimize():
    model = nn.Sequential(nn.Linear(4, 2)).eval()
    lazy = torchweld.optimize(nn.Sequential(nn.LazyLinear(2)).eval())
    empty = torchweld.optimize(copy.deepcopy(model).to("meta"))
    lazy(torch.randn(3, 4))
    for fast in (lazy, empty):
        fast.load_state_dict(model.state_dict(), assign=True)
        assert_same_call(fast, model, torch.randn(3, 4))
        assert_kernels_ran(fast)


def test_objects_as_arguments_and_results():
    @dataclasses.dataclass
    class Result:
        y: torch.Tensor

    model = net(lambda m, batch: Result(m.fc(batch["x"])), fc=nn.Linear(4, 2))
    for kind in (dict, collections.UserDict):
        fast, batch = torchweld.optimize(model), kind(x=torch.randn(3, 4))
        assert_same(fast(batch).y, model(batch).y)
        assert_kernels_ran(fast)


def test_an_error_that_the_model_catches():
    model = net(factor_or_default, fc=nn.Linear(4, 4))
    fast = torchweld.optimize(model)
    for sign in (1, -1, 1):
        assert_same_call(fast, model, torch.rand(2, 4) * sign)
    assert_kernels_ran(fast)


def test_an_argument_with_gaps_cannot_be_viewed_flat():
    model = net(lambda m, x: x.view(-1) * 2)
    fast, x = torchweld.optimize(model), torch.randn(3, 8)
    assert_same_call(fast, model, x)
    assert_same_error(fast, model, x[:, :4])
    assert_same_call(fast, model, x)
    assert_only_kernels_ran(fast)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["jit", "export", "compile"],
)
def test_other_tracers_see_the_model(convert):
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU()).eval()
    assert_same_call(convert(torchweld.optimize(model), torch.randn(8, 4)), model, torch.randn(8, 4))


def test_a_dropped_model_frees_its_weights():
    fast = torchweld.optimize(nn.Linear(4, 2).eval())
    fast(torch.randn(3, 4))
    weight = weakref.ref(fast.weight)
    del fast
    gc.collect()
    assert weight() is None

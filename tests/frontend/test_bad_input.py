"""Bad input raises what eager raises, and leaves the model as fast as it was."""

import warnings

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same_call, assert_same_error, net, reasons
from torchweld._frontend import python_runs

ones, ids = torch.ones, torch.tensor
LAYERS = {
    "linear": (
        lambda: nn.Linear(4, 3),
        ones(2, 4),
        [ones(2, 5), ones(2, 1), ones(()), ones(2, 4).double(), ones(2, 4).long()],
    ),
    "conv1d": (
        lambda: nn.Conv1d(3, 4, 3),
        ones(2, 3, 5),
        [ones(2, 4, 5), ones(2, 1, 5), ones(2, 3, 2), ones(2, 3, 5).half()],
    ),
    "conv2d": (
        lambda: nn.Conv2d(3, 4, 3, 2),
        ones(1, 3, 5, 5),
        [ones(1, 2, 5, 5), ones(1, 3, 2, 5), ones(1, 3, 5, 5).byte()],
    ),
    "deconv": (lambda: nn.ConvTranspose1d(3, 4, 2, padding=2), ones(2, 3, 6), [ones(2, 4, 6), ones(2, 3, 2)]),
    "batch norm": (
        lambda: nn.BatchNorm1d(3),
        ones(2, 3),
        [ones(2, 1), ones(2, 4), ones(2, 3).double(), ones(2, 3).long()],
    ),
    "layer norm": (lambda: nn.LayerNorm(3), ones(2, 3), [ones(2, 1), ones(2, 4), ones(2, 3).double()]),
    "group norm": (lambda: nn.GroupNorm(2, 4), ones(2, 4, 3), [ones(2, 2, 3), ones(2, 6, 3), ones(2, 4, 3).double()]),
    "prelu": (lambda: nn.PReLU(3), ones(2, 3), [ones(2, 1), ones(2, 3).double()]),
    "softmax": (lambda: nn.Softmax(1), ones(2, 3), [ones(2), ones(2, 3).long()]),
    "gelu": (nn.GELU, ones(2, 3), [ones(2, 3).long(), "text", None]),
    "embedding": (lambda: nn.Embedding(5, 3), ids([0, 4]), [ids([0, 5]), ids([-1, 0]), ids([1 << 40, 0]), ones(2)]),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_errors_are_eagers(name):
    build, good, bad = LAYERS[name]
    model = build().eval()
    fast = torchweld.optimize(model)
    for _ in ("before a good call", "after one"):
        for x in bad:
            assert_same_error(fast, model, x)
        assert_same_call(fast, model, good * torch.rand_like(good) if good.is_floating_point() else good)
    assert reasons(fast) == []
    assert_same_call(fast, model, good[:0])


def test_a_tensor_on_another_device_is_left_to_eager():
    model = net(lambda self, x: x * self.scale, scale=torch.ones(3))
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.ones(3))
    assert_same_error(fast, model, torch.ones(3, device="meta"))


def test_a_cpu_with_no_row_runs_in_aten_with_one_warning(monkeypatch):
    monkeypatch.setattr(python_runs, "select_isa", lambda: None)
    monkeypatch.setattr(python_runs, "_warned", [])
    model = nn.Linear(4, 3).eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fast in (torchweld.optimize(model), torchweld.optimize(model)):
            assert_same_call(fast, model, torch.randn(2, 4))
    assert ["run in ATen" in str(warning.message) for warning in caught] == [True]
    assert reasons(fast) == [f"forward: {python_runs.NO_ISA}"]


def test_missing_arguments():
    model = nn.Linear(4, 3).eval()
    fast = torchweld.optimize(model)
    assert_same_error(fast, model)
    assert_same_call(fast, model, input=torch.randn(4))
    assert_kernels_ran(fast)

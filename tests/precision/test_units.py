"""Calibration balances channels whatever units they come in, as raw features and sensors' readings do."""

import copy

import pytest
import torch
from torch import nn

import torchweld
from tests.support.precision import error, precisions_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def int8_error(model, seen, x):
    fast = torchweld.optimize(model.eval(), dtype=torch.int8, calibration=[seen])
    found = error(fast(x), model(x))
    assert set(precisions_of(fast)) == {"int8"} and not torchweld.explain(fast).clipped_calls
    return found


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(128, 64), (512, 128)),
        (lambda: nn.Linear(128, 64), (40, 128)),
        (lambda: nn.Conv1d(32, 24, 3), (8, 32, 500)),
        (lambda: nn.Conv1d(32, 32, 3, groups=32), (8, 32, 500)),
    ],
    ids=["linear", "too few rows for correlations", "convolution", "depthwise"],
)
def test_channels_five_decades_apart(build, shape):
    layer, (seen, x) = build(), torch.rand(2, *shape) * 2 - 1
    x *= 0.9
    units, rescaled = torch.logspace(0, 5, shape[1]).view(-1, *[1] * (len(shape) - 2)), copy.deepcopy(layer)
    rescaled.weight /= units if layer.weight.shape[1] > 1 else units[:, None]
    assert int8_error(rescaled, seen * units, x * units) < 1.5 * int8_error(layer, seen, x) < 0.03


def test_channels_that_calibration_never_saw_move():
    model, (seen, x) = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64)), torch.randn(2, 512, 128)
    usual = int8_error(model, seen, x)
    seen[:, :16] = 0
    fast = torchweld.optimize(model, dtype=torch.int8, calibration=[seen])
    assert error(fast(x), model(x)) < 1.5 * usual and precisions_of(fast) == ["int8"] * 2
    assert torchweld.explain(fast).clipped_calls == 1

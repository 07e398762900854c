"""The first call of a capture runs in eager too, and the two results are compared."""

import copy
import warnings

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, both_entry_points, net, reasons
from torchweld._frontend.comparison import difference
from torchweld._plan.plan import Plan

X = torch.linspace(-2, 2, 12).view(3, 4)


def break_plans(monkeypatch, spoil):
    run = Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, tensors: [spoil(each) for each in run(plan, tensors)])


@both_entry_points
@pytest.mark.parametrize("spoil", [lambda y: y * 1.01, lambda y: y * torch.nan, lambda y: y.T.contiguous().T])
@torch.no_grad()
def test_a_wrong_capture_is_never_used(entry, spoil, monkeypatch):
    break_plans(monkeypatch, spoil)
    model = nn.Sequential(nn.Linear(4, 4)).eval()
    fast = entry(model)
    with pytest.warns(RuntimeWarning, match="differs from eager.*please report"):
        assert_same_call(fast, model, X)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert_same_call(fast, model, X)
    assert any("differs from eager" in reason for reason in reasons(fast))


@torch.no_grad()
def test_a_wrong_write_does_not_reach_the_buffer(monkeypatch):
    break_plans(monkeypatch, lambda y: y + 1)
    fast = torchweld.optimize(net(lambda m, x: m.total.add_(x).shape, total=torch.zeros(3, 4)))
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        fast(X)
    fast(X)
    assert_same(fast.total, X * 2)


@torch.no_grad()
def test_a_wrong_capture_is_not_saved(monkeypatch, tmp_path):
    break_plans(monkeypatch, torch.neg)
    fast = torchweld.optimize(nn.Linear(4, 4).eval())
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        fast(X)
    with pytest.raises(torchweld.ModelFileError, match="differs from eager"):
        torchweld.save(fast, tmp_path / "model")


@both_entry_points
def test_writes_and_draws_happen_once(entry):
    def history(prepare):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        fast = prepare(model)
        with torch.no_grad():
            return fast, [(fast(X), copy.deepcopy(model.state_dict()), torch.rand(2)) for _ in range(3)]

    fast, actual = history(entry)
    assert_same(actual, history(lambda model: model)[1])
    assert_kernels_ran(fast)


@torch.no_grad()
def test_assert_kernels_ran_judges_the_latest_call():
    fast = torchweld.optimize(nn.Tanh().eval())
    fast(X)
    assert_kernels_ran(fast)
    fast(X.double())
    with pytest.raises(AssertionError):
        assert_kernels_ran(fast)


@pytest.mark.parametrize(
    "ours, eagers, agree",
    [
        (X * 1.00001, X, True),
        (torch.tensor(1e-7), torch.tensor(-1e-7), True),
        (X / 0, X / 0, True),
        (X * 1e38, X * 1e38, True),
        (X.log(), X.log(), True),
        (X.log(), X.log().nan_to_num(), False),
        (X.log() + 1, X.log(), False),
        (X / 0, -X / 0, False),
        (X.double(), X, False),
        (X.long(), X.long() + 1, False),
        (3, 4, False),
        (None, X, False),
    ],
)
def test_what_counts_as_a_difference(ours, eagers, agree):
    assert (difference([ours], [eagers], compares_values=True, has_halves=False) == "") == agree

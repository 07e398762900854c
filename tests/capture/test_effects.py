"""What a forward does besides computing its result still happens, at every call."""

import collections
import copy
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, both_entry_points, net


def writes_to_views_of_an_argument(self, x):
    x[:, 0] = 1
    x.t()[1:3].mul_(2)
    return self.fc(x), x[1]


def writes_to_a_view_of_a_buffer(self, x):
    self.total[1:].add_(x[0, 1:])
    return self.fc(x + self.total)


def replaces_a_buffer(self, x):
    self.total = self.total + x[0]
    return self.fc(x + self.total)


def replaces_a_weights_data(self, x):
    self.fc.weight.data = self.fc.weight.data * 0.5
    return self.fc(x)


def replaces_a_results_data(self, x):
    y = self.fc(x)
    y.data = y.data.sign()
    return y + 1


def writes_to_a_weights_data(self, x):
    self.fc.weight.data.mul_(0.5)
    return self.fc(x)


def counts_calls(self, x):
    self.calls += 1
    return self.fc(x) * self.calls


def counts_in_an_array(self, x):
    self.array += 1
    return self.fc(x) * float(self.array[0])


def counts_with_an_iterator(self, x):
    return self.fc(x) * next(self.counter)


def remembers_in_a_deque(self, x):
    self.recent.append(x.sum())
    return self.fc(x) * sum(self.recent)


def branches_on_values(self, x):
    return self.fc(x) if x.sum() > 0 else -self.fc(x)


def selects_by_values(self, x):
    return self.fc(x)[x > 0]


def swallows_errors(self, x):
    try:
        scale = x.max().item()
    except Exception:
        scale = 1.0
    return self.fc(x) * scale


def draws_from_torch(self, x):
    return self.fc(x) + torch.randn_like(x) - torch.randn_like(x)


def draws_from_python(self, x):
    return self.fc(x) * random.random()


def draws_from_its_own_generator(self, x):
    return self.fc(x) * self.generator.random()


def seeds_torch(self, x):
    torch.manual_seed(99)
    return self.fc(x) + torch.rand(4)


def prints(self, x):
    print("shape", x.shape)
    return self.fc(x)


def takes_gradients_itself(self, x):
    with torch.enable_grad():
        self.fc(x).sum().backward()
    return x * self.fc.bias.grad


@torch.inference_mode()
def runs_in_inference_mode(self, x):
    return self.fc(x).relu_().reshape(-1)


FORWARDS = [value for value in list(globals().values()) if getattr(value, "__module__", "") == __name__]


def build(forward):
    torch.manual_seed(0)
    counters = {"calls": 0, "array": np.zeros(1), "counter": itertools.count(1), "recent": collections.deque([0], 1)}
    return net(forward, fc=nn.Linear(4, 4), total=torch.zeros(4), generator=random.Random(0), **counters)


@pytest.mark.parametrize("forward", FORWARDS, ids=lambda forward: forward.__name__)
@torch.no_grad()
def test_each_call_matches_eagers(forward, capsys):
    def history(model):
        torch.manual_seed(1)
        random.seed(1)
        inputs = [torch.randn(2, 4) + shift for shift in (2, -2, 2)]
        return [model(x) for x in inputs], inputs, model.state_dict(), capsys.readouterr().out

    fast = torchweld.optimize(build(forward))
    assert_same(history(fast), history(build(forward)))
    if forward is not takes_gradients_itself:
        assert_kernels_ran(fast)


@both_entry_points
@torch.no_grad()
def test_results_alias_what_they_alias_in_eager(entry):
    def forward(self, x):
        y = self.fc(x)
        return x, x[1:], y, y.t(), x.clone(), self.fc.bias * 2

    model = build(forward)
    fast, x = entry(model), torch.randn(3, 4)
    same, rows, y, transposed, clone, doubled = fast(x)
    assert same is x
    assert (rows.data_ptr(), transposed.data_ptr()) == (x[1:].data_ptr(), y.data_ptr())
    clone.zero_()
    doubled.zero_()
    assert x.all()
    assert_same_call(fast, model, x)
    assert_kernels_ran(fast)


@both_entry_points
def test_a_write_to_overlapping_arguments(entry):
    def apart(x):
        return x[0].clone(), x[1]

    model = net(lambda self, x, y: x.add_(1) * y)
    fast = entry(model)
    for pick in (apart, lambda x: (x[0], x[0]), lambda x: (x, x), lambda x: (x[:, 0], x[1]), apart):
        x = torch.randn(2, 2)
        twin = copy.deepcopy(x)
        assert_same((fast(*pick(x)), x), (model(*pick(twin)), twin))
    assert_kernels_ran(fast)


def test_changes_to_a_dict_argument_are_kept():
    def forward(self, features):
        features["y"] = self.fc(features["x"])
        return features

    model = build(forward)
    fast = torchweld.optimize(model)
    for _ in range(2):
        assert_same_call(fast, model, {"x": torch.randn(2, 4)})
    assert_kernels_ran(fast)

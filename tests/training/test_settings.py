"""A backward belongs to its own forward, whatever is switched between the two."""

import types

import pytest
import torch
from torch import nn

from tests.frontend.parity import assert_kernels_ran, assert_same, both_entry_points, net

LEVELS = {"now": 1.0}
SETTINGS = {
    "attribute": (lambda self: self.level, lambda model, on: setattr(model, "level", 1.0 + on)),
    "config": (lambda self: self.config.level, lambda model, on: setattr(model.config, "level", 1.0 + on)),
    "global": (lambda self: LEVELS["now"], lambda model, on: LEVELS.update(now=1.0 + on)),
    "default_dtype": (
        lambda self: (torch.tensor(1 + 1e-9) - 1) * 1e9 + 1,
        lambda model, on: torch.set_default_dtype(torch.float64 if on else torch.float32),
    ),
}


@both_entry_points
@pytest.mark.parametrize(("level_of", "switch"), SETTINGS.values(), ids=SETTINGS)
def test_a_setting_that_holds_only_during_forward(entry, level_of, switch):
    def train(model):
        gradients, x = [], torch.ones(3, 4)
        for _ in range(2):
            model.zero_grad()
            switch(model, True)
            try:
                result = model(x)
            finally:
                switch(model, False)
            result.sum().backward()
            gradients.append(model.fc.weight.grad)
        return gradients

    model = net(lambda self, x: self.fc(x) / level_of(self), fc=nn.Linear(4, 2), config=types.SimpleNamespace())
    fast = entry(model)
    assert_same(train(fast), [torch.full((2, 4), 1.5)] * 2)
    assert_kernels_ran(fast)

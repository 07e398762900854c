"""Whatever a forward reads from Python may change between calls."""

import sys
import types

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_only_kernels_ran, assert_same, assert_same_call, net

SCALE = 1.0
OPTIONS = {"scale": 1.0}
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 1.0
SLOPE = nn.LeakyReLU(1.0).eval()
TABLE = torch.ones(())
HERE = sys.modules[__name__]


def scaled(x):
    return x * SCALE


class Slotted:
    __slots__ = ("scale",)
    default = 1.0

    def __init__(self):
        self.scale = 1.0


class Reader(nn.Module):
    factor = 1.0

    def __init__(self, read):
        super().__init__()
        self.fc, self.read = nn.Linear(4, 4), read
        self.scale, self.scales, self.slotted = 1.0, [1.0], Slotted()
        self.config = types.SimpleNamespace(inner={"scale": 1.0})

    def forward(self, x):
        return self.read(self, self.fc(x))

    def method(self, x):
        return x


READS_AND_CHANGES = {
    "attribute": (lambda m, x: x * m.scale, lambda m, patch: patch.setattr(m, "scale", 3.0)),
    "new attribute": (lambda m, x: x * getattr(m, "more", 1), lambda m, patch: setattr(m, "more", 3)),
    "list": (lambda m, x: x * sum(m.scales), lambda m, patch: m.scales.append(2.0)),
    "config": (lambda m, x: x * m.config.inner["scale"], lambda m, patch: patch.setitem(m.config.inner, "scale", 3.0)),
    "slots": (lambda m, x: x * m.slotted.scale, lambda m, patch: patch.setattr(m.slotted, "scale", 3.0)),
    "class attribute": (lambda m, x: x * m.factor, lambda m, patch: patch.setattr(Reader, "factor", 3.0)),
    "default of a config": (lambda m, x: x * m.slotted.default, lambda m, patch: patch.setattr(Slotted, "default", 3)),
    "method": (lambda m, x: m.method(x), lambda m, patch: patch.setattr(Reader, "method", lambda m, x: x * 3)),
    "global": (lambda m, x: x * SCALE, lambda m, patch: patch.setattr(HERE, "SCALE", 3.0)),
    "global of a helper": (lambda m, x: scaled(x), lambda m, patch: patch.setattr(HERE, "SCALE", 3.0)),
    "global in a loop": (lambda m, x: sum(x * SCALE for _ in "ab"), lambda m, patch: patch.setattr(HERE, "SCALE", 3)),
    "global dict": (lambda m, x: x * OPTIONS["scale"], lambda m, patch: patch.setitem(OPTIONS, "scale", 3.0)),
    "python module": (lambda m, x: x * SETTINGS.scale, lambda m, patch: patch.setattr(SETTINGS, "scale", 3.0)),
    "global layer": (lambda m, x: SLOPE(x), lambda m, patch: patch.setattr(SLOPE, "negative_slope", 3.0)),
    "global tensor": (lambda m, x: x * TABLE, lambda m, patch: TABLE.add_(1)),
    "new global tensor": (lambda m, x: x * TABLE, lambda m, patch: patch.setattr(HERE, "TABLE", TABLE + 1)),
}


@pytest.mark.parametrize("name", READS_AND_CHANGES)
@torch.no_grad()
def test_a_change_shows_in_the_next_call(name, monkeypatch):
    read, change = READS_AND_CHANGES[name]
    fast, x = torchweld.optimize(Reader(read).eval()), torch.randn(8, 4)
    before = fast(x)
    change(fast, monkeypatch)
    after = fast(x)
    assert not torch.equal(before, after)
    assert_same(after, read(fast, nn.functional.linear(x, fast.fc.weight, fast.fc.bias)))
    assert_only_kernels_ran(fast)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)).eval()


REGISTRATIONS = {
    "forward": lambda model, note: model[1].register_forward_hook(lambda module, args, y: note(y) * 2),
    "pre": lambda model, note: model[2].register_forward_pre_hook(lambda module, args: note(args[0]) + 1),
    "root": lambda model, note: model.register_forward_hook(lambda module, args, y: note(y) * 2),
    "backward": lambda model, note: model[2].register_full_backward_hook(lambda module, dx, dy: (note(dx[0]) * 2,)),
    "global": lambda model, note: register_module_forward_hook(lambda module, args, y: note(y) * 2),
    "parameter": lambda model, note: model[0].weight.register_hook(lambda gradient: note(gradient) * 2),
}


@pytest.mark.parametrize("kind", REGISTRATIONS)
def test_hooks_run_from_when_they_are_added_until_they_are_removed(kind):
    def history(prepare):
        torch.manual_seed(0)
        model, x, seen = prepare(layers()), torch.randn(3, 4), []
        seen.append(model(x))
        with REGISTRATIONS[kind](model, lambda tensor: seen.append(tensor) or tensor):
            for _ in range(2):
                model(x).sum().backward()
        return model, (seen, model(x), model[0].weight.grad)

    fast, actual = history(torchweld.optimize)
    assert_same(actual, history(lambda model: model)[1])
    assert_kernels_ran(fast)


def test_a_hook_from_before_optimize_runs_once_a_call():
    model, seen = layers(), []
    model[0].register_forward_hook(lambda module, args, y: seen.append(y))
    fast = torchweld.optimize(model)
    for calls in (2, 4):
        assert_same_call(fast, model, torch.randn(3, 4))
        assert len(seen) == calls
    assert_kernels_ran(fast)


@torch.no_grad()
def test_a_wrapper_around_forward_runs_once():
    model, x = layers(), torch.randn(3, 4)
    fast = torchweld.optimize(model)
    inner = fast.forward
    fast.forward = lambda x: inner(x) + 1
    assert_same(fast(x), model(x) + 1)
    assert_kernels_ran(fast)


@torch.no_grad()
def test_an_argument_that_keeps_changing():
    model = net(lambda self, x, position: self.fc(x) + position, fc=nn.Linear(4, 2))
    fast = torchweld.optimize(model)
    for position in range(20):
        assert_same_call(fast, model, torch.randn(3, 4), position)
    assert_kernels_ran(fast)

"""State that lies deep, or in unusual places. Each change shows in the next call, which is still one native call."""

import collections
import copy
import dataclasses
import enum
import functools
import importlib
import operator
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, assert_same_call, net, reasons

HERE = sys.modules[__name__]
LEVELS = torch.tensor([1.0, 2.0])
DEFAULTS = types.SimpleNamespace(level=1)
X = torch.linspace(-2, 2, 12).view(3, 4)


@dataclasses.dataclass
class Knob:
    level: float = 1.0

    def apply(self, x):
        return x * self.level

    @property
    def double(self):
        return 2 * self.level

    def __call__(self, x):
        return x + self.level


class Inverse(Knob):
    def apply(self, x):
        return -x


def nested(depth):
    return functools.reduce(lambda inner, _: {"inner": [inner]}, range(depth), Knob())


def innermost(value):
    while isinstance(value, dict):
        value = value["inner"][0]
    return value


def closure():
    level = 1.0

    def scale(x):
        return x * level

    def change():
        nonlocal level
        level = 3.0

    scale.change = change
    return scale


def in_turn(m, x):
    for layer in m.part.values():
        x = layer(x)
    return x


def tagged():
    weight = nn.Parameter(torch.ones(4))
    weight.gain = 1.0
    return weight


def turn_up(knob):
    knob.level = 3.0


def swap_member(members):
    members.remove(0)
    members.add(1)


# Each has a maker of the model's part, its forward, and a change to the part.
CASES = {
    "deep": (lambda: nested(60), lambda m, x: x * innermost(m.part).level, lambda part: turn_up(innermost(part))),
    "long list": (lambda: [1.0] * 5000, lambda m, x: x * m.part[4000], lambda part: part.__setitem__(4000, 3.0)),
    "large dict": (lambda: dict.fromkeys(range(999), 1), lambda m, x: x * m.part[7], lambda part: part.update({7: 3})),
    "set": (lambda: {0}, lambda m, x: x * 2 if 0 in m.part else x + 1, swap_member),
    "deque": (lambda: collections.deque([1.0, 3.0]), lambda m, x: x * m.part[0], lambda part: part.rotate()),
    "array": (lambda: np.ones(999), lambda m, x: x * float(m.part[500]), lambda part: part.__setitem__(500, 3)),
    "order of a ModuleDict": (
        lambda: nn.ModuleDict({"a": nn.Softplus(), "b": nn.Tanh()}),
        in_turn,
        lambda part: part.update({"a": part.pop("a")}),
    ),
    "order of an OrderedDict": (
        lambda: collections.OrderedDict(a=torch.exp, b=torch.tanh),
        in_turn,
        lambda part: part.move_to_end("a"),
    ),
    "bound method": (lambda: Knob().apply, lambda m, x: m.part(x), lambda part: turn_up(part.__self__)),
    "partial": (
        lambda: functools.partial(Knob.apply, Knob()),
        lambda m, x: m.part(x),
        lambda part: turn_up(part.args[0]),
    ),
    "callable object": (Knob, lambda m, x: m.part(x), turn_up),
    "property": (Knob, lambda m, x: x * m.part.double, turn_up),
    "computed name": (Knob, lambda m, x: x * getattr(m.part, "".join(["le", "vel"])), turn_up),
    "attrgetter": (Knob, lambda m, x: x * operator.attrgetter("part.level")(m), turn_up),
    "vars": (Knob, lambda m, x: x * sum(vars(m.part).values()), turn_up),
    "class of an object": (Knob, lambda m, x: m.part.apply(x), lambda part: setattr(part, "__class__", Inverse)),
    "closure": (closure, lambda m, x: m.part(x), lambda part: part.change()),
    "default argument": (
        lambda: lambda x, level=1.0: x * level,
        lambda m, x: m.part(x),
        lambda part: setattr(part, "__defaults__", (3.0,)),
    ),
    "attribute of a weight": (tagged, lambda m, x: x * m.part * m.part.gain, lambda part: setattr(part, "gain", 3.0)),
    "requires_grad of a weight": (
        tagged,
        lambda m, x: x * (2 if m.part.requires_grad else 3),
        lambda part: part.requires_grad_(False),
    ),
    "enum": (
        lambda: enum.Enum("Preset", {"A": [1.0]}).A,
        lambda m, x: x * m.part.value[0],
        lambda part: part.value.insert(0, 3.0),
    ),
    "stored attrgetter": (
        lambda: (operator.attrgetter("level"), Knob()),
        lambda m, x: x * m.part[0](m.part[1]),
        lambda part: turn_up(part[1]),
    ),
    "equality": (lambda: types.SimpleNamespace(level=1), lambda m, x: x * 2 if m.part == DEFAULTS else x + 1, turn_up),
    "numpy's objects": (
        lambda: np.poly1d([1.0, 2.0]),
        lambda m, x: x * float(m.part(2.0)),
        lambda part: part.__setitem__(0, 9),
    ),
    "singledispatch": (
        lambda: functools.singledispatch(lambda x: x + 1),
        lambda m, x: m.part(x),
        lambda part: part.register(torch.Tensor, lambda x: x * 3),
    ),
    "getattr of a weight": (
        tagged,
        lambda m, x: x * (2 if getattr(m.part, "requires_grad", 0) else 3),
        lambda part: part.requires_grad_(False),
    ),
    "getattr of a weight, by a computed name": (
        tagged,
        lambda m, x: x * (2 if getattr(m.part, "REQUIRES_GRAD".lower()) else 3),
        lambda part: part.requires_grad_(False),
    ),
    "length of a tensor in an object": (
        lambda: Knob(torch.ones(2)),
        lambda m, x: x / len(m.part.level),
        lambda part: part.level.resize_(5),
    ),
    "values of a global tensor": (Knob, lambda m, x: x * LEVELS.tolist()[0], lambda part: LEVELS.add_(1)),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_change_by_the_caller_shows_in_the_next_call(name):
    make, forward, change = CASES[name]
    part = make()
    fast = torchweld.optimize(net(forward, part=part))
    before = [fast(X), fast(X)]
    change(fast.part if isinstance(part, nn.Module) else part)
    for _ in range(2):
        after = fast(X)
        assert not torch.equal(before[1], after)
        assert_same(after, forward(fast, X))
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize(
    "owner, name, replacement",
    [
        (nn.Tanh, "forward", lambda self, x: x * 3),
        (torch, "tanh", torch.sigmoid),
        (nn.functional, "linear", lambda x, weight, bias: x @ weight),
        (torch.Tensor, "softmax", lambda x, axis: x + 1),
    ],
)
@torch.no_grad()
def test_a_patch_after_the_first_call(owner, name, replacement, monkeypatch):
    model = net(lambda m, x: m.tanh(m.fc(x)).softmax(1), fc=nn.Linear(4, 4), tanh=nn.Tanh())
    fast = torchweld.optimize(model)
    before = fast(X)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        assert not torch.allclose(model(X), before)
        assert_same_call(fast, model, X)
    assert_same(fast(X), before)
    assert_only_kernels_ran(fast)
    assert torchweld.explain(fast).captures == 2


@torch.no_grad()
def test_a_branch_that_other_sizes_take_reads_the_present_value():
    model = net(lambda m, x: x * m.large if x.shape[0] > 4 else x * m.small, small=2.0, large=3.0)
    fast = torchweld.optimize(model)
    fast(X)
    for fast.large in (5.0, 7.0):
        assert_same(fast(torch.ones(6, 4)), torch.full((6, 4), fast.large))
        assert_same(fast(X), X * 2)
    assert_only_kernels_ran(fast)


@torch.no_grad()
def test_what_forward_does_not_read_costs_no_capture():
    fast = torchweld.optimize(net(lambda m, x: x * m.config.level, config=Knob()))
    for fast.step in range(5):
        fast.config.note = HERE.STEP = fast.step
        assert_same(fast(X), X)
    assert torchweld.explain(fast).captures == 1


@torch.no_grad()
def test_the_log_names_what_changed(caplog):
    fast = torchweld.optimize(net(lambda m, x: x * m.config.level, config=Knob()))
    with caplog.at_level("INFO", "torchweld"):
        for fast.config.level in (1.0, 2.0):
            fast(X)
    assert "self.config.level has changed" in caplog.text


@torch.no_grad()
def test_the_config_of_a_transformers_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, **sizes)
    model, ids = transformers.BertModel(config).eval(), torch.arange(10).view(2, 5)
    fast = torchweld.optimize(model)
    for config.output_hidden_states in (False, True, False):
        assert_same_call(fast, model, ids)
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize("size_of", [str, "{:d}".format, lambda size: f"{size}", lambda size: "%d" % size])  # noqa: UP031
@torch.no_grad()
def test_the_text_of_a_size(size_of):
    model = net(lambda m, x: x * {"10": 2.0, "15": 3.0}.get(size_of(x.shape[0]), 1.0))
    fast = torchweld.optimize(model)
    for size in (14, 15, 10, 4):
        assert_same_call(fast, model, torch.randn(size))
    assert_only_kernels_ran(fast)


def test_a_setting_that_holds_only_during_forward():
    def gradients(prepare):
        torch.manual_seed(0)
        config = types.SimpleNamespace(level=1.0)
        model = prepare(net(lambda m, x: m.fc(x) / m.config.level, fc=nn.Linear(4, 2), config=config).train())
        for _ in range(3):
            config.level = 4.0
            result = model(X)
            config.level = 1.0
            result.sum().backward()
        assert config.level == 1.0
        return model, model.fc.weight.grad

    fast, actual = gradients(torchweld.optimize)
    assert_same(actual, gradients(lambda model: model)[1])
    assert reasons(fast) == []


def test_a_hooks_handle_in_the_copy_removes_the_copys_hook():
    model = nn.Sequential(nn.Tanh()).eval()
    model.handle = model[0].register_forward_hook(lambda module, args, y: y + 1)
    fast = torchweld.optimize(model)
    fast.handle.remove()
    assert_same((fast(X), model(X)), (X.tanh(), X.tanh() + 1))


@torch.no_grad()
def test_a_shallow_copy_runs_on_its_own_attributes():
    fast = torchweld.optimize(net(lambda m, x: x * m.gain, gain=1.0))
    twin = copy.copy(fast)
    twin.gain = 3.0
    assert_same((fast(X), twin(X)), (X, X * 3))
    assert_only_kernels_ran(twin)


@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
@pytest.mark.parametrize(
    "forward", [lambda m, x, y: x + y - m.config.level, lambda m, x, y: x if y is m.config.level else x + y + 1]
)
@torch.no_grad()
def test_an_argument_that_forward_also_reaches_by_itself(forward, order):
    model = net(forward, config=Knob(torch.zeros(4)))
    fast, choices = torchweld.optimize(model), (model.config.level, torch.ones(4))
    for at in order:
        assert_same(fast(X, choices[at]), model(X, choices[at]))


def test_a_closures_tensor_begins_to_need_a_gradient():
    prompt = torch.ones(4)
    fast = torchweld.optimize(net(lambda m, x: m.fc(x * prompt), fc=nn.Linear(4, 2)))
    fast(X)
    prompt.requires_grad_()
    fast(X).sum().backward()
    assert_same(prompt.grad, (X * fast.fc.weight.detach().sum(0)).sum(0))


@torch.no_grad()
def test_a_users_file_with_the_name_of_a_standard_module(tmp_path, monkeypatch):
    (tmp_path / "tabnanny.py").write_text("def forward(self, x):\n    return x * self.gain\n")
    monkeypatch.syspath_prepend(tmp_path)
    fast = torchweld.optimize(net(importlib.import_module("tabnanny").forward, gain=1.0))
    for fast.gain in (1.0, 2.0):
        assert_same(fast(X), X * fast.gain)
    del sys.modules["tabnanny"]
    assert_only_kernels_ran(fast)


@torch.no_grad()
def test_an_optional_import_that_appears_later(monkeypatch):
    def forward(m, x):
        try:
            from optional_plugin import GAIN
        except ImportError:
            return x + 1
        return x * GAIN

    model, plugin = net(forward), types.ModuleType("optional_plugin")
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, X)
    monkeypatch.setitem(sys.modules, "optional_plugin", plugin)
    for plugin.GAIN in (2.0, 3.0):
        assert_same_call(fast, model, X)
    assert_only_kernels_ran(fast)


@torch.no_grad()
def test_a_function_that_is_registered_again_in_transformers():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, initializer_range=0.3, **sizes)).eval()
    model.config._attn_implementation = "values-alone"
    fast = torchweld.optimize(model)
    for gain in (1, 3):
        attend = functools.partial(lambda gain, module, q, k, v, *_, **__: (gain * v.transpose(1, 2), None), gain)
        transformers.AttentionInterface.register("values-alone", attend)
        assert_same_call(fast, model, torch.arange(10).view(2, 5))
    assert_only_kernels_ran(fast)

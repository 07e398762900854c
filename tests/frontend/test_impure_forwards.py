"""A forward that no guard can follow runs in Python, exactly once a call, with its submodules compiled."""

import collections
import contextvars
import dataclasses
import datetime
import functools
import itertools
import logging
import os
import random
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import torchweld
from tests.frontend.parity import (
    assert_kernels_ran,
    assert_only_kernels_ran,
    assert_same,
    assert_same_call,
    net,
    reasons,
)

X = torch.linspace(-2, 2, 12).view(3, 4)
REQUEST = contextvars.ContextVar("request")
LOCAL = threading.local()


def around(function):
    """The function is in a module of its own, between two that have graphs."""
    return nn.Sequential(nn.Linear(4, 4), net(lambda m, x: function(x)), nn.Linear(4, 2)).eval()


SOURCES = {
    "REQUEST": (lambda: REQUEST.get(), REQUEST.set),
    "LOCAL": (lambda: LOCAL.level, lambda level: setattr(LOCAL, "level", level)),
    "environ": (lambda: float(os.environ["LEVEL"]), lambda level: os.environ.update(LEVEL=str(level))),
    "getenv": (lambda: float(os.getenv("LEVEL")), lambda level: os.environ.update(LEVEL=str(level))),
    "random": (lambda: random.random(), random.seed),
    "numpy": (lambda: np.random.rand(), np.random.seed),
}


@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_a_value_from_outside_is_read_at_each_call(name, monkeypatch):
    monkeypatch.setenv("LEVEL", "0")
    read, write = SOURCES[name]
    model = around(lambda x: x * read())
    fast = torchweld.optimize(model)
    for level in range(1, 5):
        write(level)
        expected = model(X)
        write(level)
        assert_same(fast(X), expected)
    assert_kernels_ran(fast)


@pytest.mark.parametrize(
    "read", [time.time, time.perf_counter, lambda: datetime.datetime.now().timestamp(), itertools.count().__next__]
)
@torch.no_grad()
def test_a_clock_moves(read):
    fast = torchweld.optimize(net(lambda m, x: (x + 1, read())))
    times = [fast(X)[1] for _ in range(5)]
    assert times == sorted(set(times))


@torch.no_grad()
def test_explain_names_the_value_and_the_line():
    REQUEST.set(1.0)
    fast = torchweld.optimize(around(lambda x: x * REQUEST.get()))
    fast(X)
    assert reasons(fast) and all("REQUEST" in each and "test_impure_forwards.py" in each for each in reasons(fast))


@torch.no_grad()
def test_each_effect_happens_once_a_call(tmp_path, capsys, caplog):
    path, seen = tmp_path / "log", []

    def write():
        with open(path, "a") as file:
            file.write("x")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        effects = [
            (write, lambda: len(path.read_text())),
            (lambda: print("x"), lambda: capsys.readouterr().out.count("x")),
            (lambda: logging.getLogger("model").warning("x"), lambda: caplog.messages.count("x")),
            (lambda: warnings.warn("x", stacklevel=1), lambda: sum(str(each.message) == "x" for each in caught)),
            (lambda: seen.append(1), lambda: len(seen)),
        ]
        for effect, count in effects:
            fast = torchweld.optimize(around(lambda x, effect=effect: (effect(), x * 2)[1]))
            for _ in range(6):
                fast(X)
            assert count() == 6
            assert_kernels_ran(fast)


@torch.no_grad()
def test_a_users_cache_gets_no_stand_in():
    table = functools.lru_cache(lambda length: torch.arange(length).float().cos())
    fast = torchweld.optimize(net(lambda m, x: x + table(x.shape[1])))
    for length in (5, 7, 5):
        assert_same(fast(torch.zeros(2, length))[0], torch.arange(length).float().cos())
    assert table.cache_info().currsize == 2 and type(table(5)) is torch.Tensor


@torch.no_grad()
def test_a_value_that_is_made_at_the_first_call_costs_one_eager_call():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(4.0)
        return x * m.table

    fast = torchweld.optimize(net(forward, table=None))
    for _ in range(3):
        assert_same(fast(X), X * torch.arange(4.0))
    assert_only_kernels_ran(fast)


def is_long(x):
    flag = x.shape[0] > 4
    return x * 2 if flag is True else x


def tag(x):
    y = x * 2
    y.gain = 7.0
    return y


@pytest.mark.parametrize("function", [lambda x: x * getattr(x, "gain", 1.0), tag, lambda x: setattr(x, "gain", 9) or x])
@torch.no_grad()
def test_attributes_on_tensors(function):
    fast = torchweld.optimize(net(lambda m, x: function(x)))
    for gain in (None, None, 3.0, 3.0, 5.0):
        ours, eagers = X.clone(), X.clone()
        if gain:
            ours.gain = eagers.gain = gain
        result, expected = fast(ours), function(eagers)
        assert_same((result, vars(result), vars(ours)), (expected, vars(expected), vars(eagers)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if type(x.shape[0]) is int else 1),
        lambda x: x * (2 if type(x) is torch.Tensor else 1),
        lambda x: x * (2 if x.is_contiguous() else 1),
        lambda x: x * (2 if torch.compiler.is_compiling() else 1),
        lambda x: x * (2 if x.requires_grad else 1),
        lambda x: x * (1 + x.storage_offset()),
        lambda x: x + (x.shape[0] - 3 if np.isscalar(x.shape[0]) else 0),
        is_long,
    ],
)
@torch.no_grad()
def test_forward_cannot_tell_that_it_is_compiled(function):
    fast = torchweld.optimize(net(lambda m, x: function(x)))
    for x in (X, X, torch.randn(5, 8)[:, :4], torch.randn(5, 4)[2:], X.clone().requires_grad_()) * 2:
        assert_same(fast(x), function(x))


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.default_generator.manual_seed])
@torch.no_grad()
def test_forward_may_reseed(seed):
    model = net(lambda m, x: (seed(7), x + torch.randn_like(x))[1])
    fast = torchweld.optimize(model)
    for _ in range(3):
        assert_same_call(fast, model, X)


class NegatedTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return -result if function is torch.tanh else result


@torch.no_grad()
def test_a_function_mode_that_is_entered_later():
    fast = torchweld.optimize(net(lambda m, x: torch.tanh(x)))
    fast(X)
    with NegatedTanh():
        result = fast(X)
    assert_same((result, fast(X)), (-X.tanh(), X.tanh()))
    assert_kernels_ran(fast)


@torch.no_grad()
def test_switching_an_effect_off_brings_the_graph_back(capsys):
    def forward(m, x):
        if m.verbose:
            print("x")
        return x * 2

    fast = torchweld.optimize(net(forward, verbose=True))
    for fast.verbose in (True, False, True, True, False):
        assert_same(fast(X), X * 2)
    assert capsys.readouterr().out.count("x") == 3
    assert_kernels_ran(fast)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


def caught(batch, step):
    try:
        return torch.linalg.cholesky(torch.eye(2) * (2.5 - batch.x[0, 0] * 0 - step))
    except RuntimeError:
        return batch.x


def recent():
    history = collections.deque(maxlen=2)
    return lambda batch, step: (history.append(step), batch.x * len(history))[1]


def cached_noise():
    noise = functools.cache(torch.randn)
    return lambda batch, step: batch.x + noise(4)


@pytest.mark.parametrize(
    "make", [lambda: caught, recent, cached_noise, lambda: lambda batch, step: batch.x * float(os.getenv("LEVEL", 1))]
)
@torch.no_grad()
def test_what_dynamo_would_miss_stays_in_python(make, monkeypatch):
    def history(prepare):
        torch.manual_seed(0)
        monkeypatch.delenv("LEVEL", raising=False)
        model, results = prepare(net(lambda m, *args: m.function(*args), function=make())), []
        for step in range(4):
            results.append(model(Batch(X), torch.tensor(step)))
            if step == 2:
                monkeypatch.setenv("LEVEL", "3")
        return results

    assert_same(history(torchweld.optimize), history(lambda model: model))


@torch.no_grad()
def test_an_assert_on_values_raises_its_own_error():
    scope = {"__name__": "model"}  # pytest rewrites this file's asserts
    exec("def forward(self, x):\n    assert (x > 0).all(), 'negative'\n    return x * 2", scope)
    fast = torchweld.optimize(net(scope["forward"]))
    for _ in range(2):
        assert_same(fast(X.abs()), X.abs() * 2)
    with pytest.raises(AssertionError, match="negative"):
        fast(X)


@torch.no_grad()
def test_a_backends_flag_is_set_at_every_call(monkeypatch):
    def forward(m, x):
        torch.backends.mkldnn.enabled = False
        return x * 2

    fast = torchweld.optimize(net(forward))
    for _ in range(3):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
        fast(X)
        assert not torch.backends.mkldnn.enabled


@torch.no_grad()
def test_a_dict_whose_keys_are_submodules():
    gains = {}
    fast = torchweld.optimize(net(lambda m, x: x * gains.get(m.fc, 1.0), fc=nn.Linear(4, 4)))
    for gains[fast.fc] in (1.0001, 3.0):
        assert_same(fast(X), X * gains[fast.fc], tolerance=0)


@torch.no_grad()
def test_hidden_states_are_collected_by_a_model_that_runs_in_python():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    model.pooler.register_forward_hook(lambda module, args, y: y + 1)
    fast = torchweld.optimize(model)
    for wanted in (True, False, True, True):
        assert_same_call(fast, model, torch.arange(10).view(2, 5), output_hidden_states=wanted)
        assert_kernels_ran(fast)

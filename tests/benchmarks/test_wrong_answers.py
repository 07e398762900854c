"""A wrong answer has no speed."""

import copy
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import operators, race, training, worker
from benchmarks.contestant import Contestant
from benchmarks.lead import Lead, leads
from benchmarks.metrics import WrongAnswer
from benchmarks.runners import BaseRunner, Job
from benchmarks.serving.measure import race_pair

RIGHT = np.ones(4)


@pytest.fixture
def run_race(monkeypatch, tmp_path):
    """Races functions from the call's number to its answer. Each has a worker's state, but no process."""

    def run(dtype, **answers):
        class Runner(BaseRunner):
            calls = 0

            def bind(self, inputs):
                return self.call

            def call(self):
                self.calls += 1
                return [answers[self.job.runner](self.calls)]

            def details(self):
                return {}

        class InProcess(Contestant):
            def __enter__(self):
                self._scratch, self._state = str(tmp_path), {}
                return self

            def start(self, inputs, cache):
                self.first_call_seconds = self.ask(worker.start, self.job, inputs, self._scratch)

            def ask(self, function, *args):
                vars(worker).update(self._state)
                result = self._attempt(lambda: function(*args))
                self._state = dict(vars(worker))
                return result

        for name in answers:
            monkeypatch.setitem(sys.modules, f"benchmarks.runners.{name}", types.SimpleNamespace(Runner=Runner))
        monkeypatch.setattr(race, "Contestant", InProcess)
        return race.race([Job(name, "unet", dtype, 1) for name in answers], 2, tmp_path, print)

    monkeypatch.setattr(worker, "os", types.SimpleNamespace(environ={}, path=worker.os.path))
    monkeypatch.setattr(worker, "tempfile", types.SimpleNamespace())
    monkeypatch.setattr(worker, "wait_until_quiet", lambda: None)
    monkeypatch.setattr(race, "TURN_SECONDS", 0)
    monkeypatch.setattr(race, "eager_answer", lambda name, batch: ([], [RIGHT]))
    return run


def right(_):
    return RIGHT


# A race of two rounds makes a first call, two turns of four calls, and a last call.
WRONG = {
    "NaN": lambda _: np.array([1, 1, 1, np.nan]),
    "infinity": lambda _: RIGHT * np.inf,
    "zeros": lambda _: RIGHT * 0,
    "another shape": lambda _: RIGHT[:1],
    "the first call": lambda call: RIGHT * (call != 1),
    "the first turn": lambda call: RIGHT * (call != 5),
    "the last timed call": lambda call: RIGHT * (call != 9),
    "after the race": lambda call: RIGHT * (call != 10),
}


@pytest.mark.parametrize("wrong", WRONG)
def test_a_wrong_runner_is_neither_the_fastest_peer_nor_in_the_lead(wrong, run_race):
    results = run_race("int8", openvino=right, inductor=WRONG[wrong], torchweld=right)
    assert "wrong answer" in results[1].failure and results[1].speed is None
    assert (leads(results)["unet"].peer, leads(results)["unet"].failed_peers) == ("openvino", ["inductor"])
    results = run_race("int8", openvino=right, torchweld=WRONG[wrong])
    assert leads(results) == {"unet": Lead(None, None, [])} and race.geometric_means(results)["torchweld"] is None


@pytest.mark.parametrize(("dtype", "usual", "wrong"), [("fp32", 1e-5, 4e-3), ("bf16", 0.02, 0.2), ("int8", 0.2, 0.7)])
def test_each_precision_has_its_own_bound(dtype, usual, wrong, run_race):
    peer, ours = run_race(dtype, openvino=lambda _: RIGHT + usual, torchweld=lambda _: RIGHT + wrong)
    assert (peer.failure, peer.error) == (None, pytest.approx(usual)) and "wrong answer" in ours.failure


def test_a_pair_is_judged_by_its_last_timed_calls():
    factors = iter([1, 1, 2])
    with pytest.raises(WrongAnswer):
        race_pair(lambda: torch.ones(2), lambda: torch.ones(2) * next(factors), 3)


def test_a_wrong_operator_has_no_speed(monkeypatch):
    monkeypatch.setattr(operators, "race", lambda calls, *_: [call() is not None for call in calls])
    monkeypatch.setattr(
        operators.ops, "weight_norm", lambda v, g, dim: operators.definition(v, g.detach(), dim) + g * 0
    )
    forward, step = operators.measure(torch.randn(3, 4), 0, 1)
    assert forward.endswith("x)") and step.startswith("failed: torchweld gave a wrong answer")


@pytest.mark.parametrize("dropout", [0, 0.01])
def test_a_training_step_is_judged_by_its_gradient(dropout):
    torch.manual_seed(0)
    eager, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout)), torch.randn(64, 8)

    def loss_of(model):
        return model(x).square().mean()

    training.check_step(copy.copy(eager), eager, loss_of)
    wrong = nn.Sequential(*eager.train())
    wrong.register_forward_hook(lambda _, __, result: 2 * result - result.detach())
    with pytest.raises(WrongAnswer, match="the gradient"):
        training.check_step(wrong, eager, loss_of)

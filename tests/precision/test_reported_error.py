"""The error that `explain` reports follows the true one, and clipping is counted."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import torchweld
from tests.support.precision import error, images, mlp, precisions_of, rows
from torchweld._frontend.first_call import EagerCall

pytestmark = pytest.mark.filterwarnings("error::torchweld.AccuracyWarning")
LEFT = "left the calibration's range"


def int8(model, calibration=None, **options):
    return torchweld.optimize(model, dtype=torch.int8, calibration=calibration, **options)


def convs():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)).eval()


def assert_true(fast, model, x):
    """Calls the model, and gives the report."""
    real, report = error(fast(x), model(x)), torchweld.explain(fast)
    is_loaded = not isinstance(fast, type(model))  # its figure leaves out the weights' own rounding
    assert report.error == pytest.approx(real, rel=1e-2 if is_loaded else 1e-3)
    return report


@pytest.fixture
def eager_runs(monkeypatch):
    runs, run = [], EagerCall.run
    monkeypatch.setattr(EagerCall, "run", lambda *args: runs.append(run(*args)))
    return runs


def _replace(model, fast):
    model[2].weight = fast[2].weight = nn.Parameter(model[2].weight.flip(0))


CHANGES = {
    "in place": lambda model, _: model[2].weight.neg_(),
    "data": lambda model, _: model[2].weight.data.neg_(),
    "numpy": lambda model, _: model[2].weight.detach().numpy().__imul__(-1),
    "replaced": _replace,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_figure_belongs_to_the_present_weights(change, calibrated):
    model, (x,) = mlp(), rows(1)
    fast = int8(model, rows() if calibrated else None)
    fast(x)
    before = torchweld.explain(fast)
    data = "the calibration data (4 batches)" if calibrated else "the first call of Sequential (20x16)"
    assert data in " ".join(str(before).split())
    CHANGES[change](model, fast)
    after = assert_true(fast, model, x)
    assert after.error != before.error and after.to_dict()["measured_on"].endswith("with the present weights")
    assert precisions_of(fast) == ["int8"] * 3
    CHANGES[change](model, fast)
    assert torchweld.explain(fast).error is None
    assert_true(fast, model, x)


def test_weights_that_kernels_read_in_place_count_too():
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 8)).eval()
    fast, x = int8(model), torch.arange(20)
    before = assert_true(fast, model, x).error
    model[0].weight[:, 0] = 300
    assert assert_true(fast, model, x).error != before
    model[0].weight.data[:, 0] = 3
    assert torchweld.explain(fast).error is None
    assert_true(fast, model, x)


def test_an_empty_batch_gives_no_figure():
    model, (x,) = mlp(), rows(1)
    fast = int8(model)
    fast(x[:0])
    assert torchweld.explain(fast).error is None
    assert_true(fast, model, x)


def test_training_steps_are_not_run_twice_and_outdate_the_figure(eager_runs):
    model, (x,) = mlp().train(), rows(1)
    fast, optimizer = torchweld.optimize(model, dtype=torch.bfloat16), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        with torch.enable_grad():
            fast(x).square().mean().backward()
        optimizer.step()
    assert len(eager_runs) == 1 and torchweld.explain(fast).error is None
    assert_true(fast.eval(), model.eval(), x)


def test_weights_that_ruin_the_precision_draw_a_warning_and_a_strict_model_goes_on():
    model, (x,) = mlp(), rows(1)
    x[:, 0] = 0
    fast = int8(model)
    torchweld.warmup(fast, [x], strict=True)
    assert torchweld.explain(fast).error < 0.04
    model[0].weight[:, 0] = 50
    with pytest.warns(torchweld.AccuracyWarning, match="with the present weights"):
        assert assert_true(fast, model, x).error > 0.1


def test_weights_that_change_at_every_call_are_seldom_measured(eager_runs):
    model, (x,) = mlp(), rows(1)
    fast = int8(model)
    for _ in range(40):
        model[4].weight.mul_(1.01)
        fast(x)
    assert len(eager_runs) <= 10
    fast(x)
    assert torchweld.explain(fast).error == pytest.approx(error(fast(x), model(x)), rel=1e-3)


def test_calibration_and_its_trials_run_eager_once(eager_runs):
    with pytest.warns(torchweld.AccuracyWarning, match="every layer in fp32"):
        fast = int8(mlp(), rows(), max_error=1e-5)
    fast(*rows(1))
    assert len(eager_runs) == 1


def test_a_shared_recipe_and_a_copy_carry_no_figure():
    first, other, (x,) = int8(mlp(), rows()), mlp(), rows(1)
    figure = torchweld.explain(first).error
    for fast in (torchweld.optimize(other, recipe=torchweld.recipe_of(first)), copy.deepcopy(int8(other, rows()))):
        assert torchweld.explain(fast).error is None
        assert_true(fast, other, x)
    assert torchweld.explain(first).error == figure


def _served(fast, way, tmp_path):
    if way == "loaded":
        torchweld.save(fast, tmp_path / "model.weld")
        return torchweld.load(tmp_path / "model.weld")
    return fast


@pytest.mark.parametrize("way", ["native", "onednn", "loaded"])
def test_a_late_drift_is_caught_at_once_and_warned_of_once(way, tmp_path):
    model, engine = convs(), "onednn" if way == "onednn" else "native"
    fast = _served(int8(model, images(8), engine=engine), way, tmp_path)
    for x in images(300):
        fast(x)
    usual = torchweld.explain(fast)
    assert (usual.clipped_calls, usual.watched_calls) == (0, 300) and "the calibration data" in usual.measured_on
    assert {step.engine for step in usual.steps if step.precision == "int8"} == {engine}
    with pytest.warns(torchweld.AccuracyWarning, match=LEFT) as caught:
        report = assert_true(fast, model, x * 4)
        assert assert_true(fast, model, x * 20).error > report.error > 10 * usual.error
    assert len(caught) == 1
    assert (report.clipped_calls, report.watched_calls) == (1, 301)
    assert report.clipping["0"] > 2 * usual.clipping["0"] and set(report.clipping) == {"0", "2"}
    assert "left the calibrated ranges" in json.loads(json.dumps(report.to_dict()))["measured_on"]
    assert "1 of 301 calls clipped" in str(report) and report.measured_on in " ".join(str(report).split())


@pytest.mark.parametrize("observer", ["min_max", "moving_average", "histogram"])
@pytest.mark.parametrize("draw", [torch.randn, lambda *shape: torch.rand(*shape).round()], ids=["normal", "binary"])
def test_held_out_data_draws_no_warning_and_few_eager_runs(observer, draw, eager_runs):
    model = convs()
    fast = int8(model, [draw(2, 3, 12, 14) for _ in range(4)], observer=observer)
    for _ in range(100):
        fast(draw(2, 3, 12, 14))
    report = torchweld.explain(fast)
    assert report.watched_calls == 100 and report.clipping["0"] < 0.01 and len(eager_runs) <= 3
    assert "the calibration data" in report.measured_on


def test_a_lasting_drift_is_not_measured_for_ever(eager_runs):
    fast = int8(convs(), images())
    with pytest.warns(torchweld.AccuracyWarning, match=LEFT):
        for x in images(100):
            fast(x * 4)
    assert torchweld.explain(fast).clipped_calls == 100 and len(eager_runs) <= 4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_negative_inputs_are_clipped_by_an_unsigned_range_and_a_sample_counts_them(layout):
    model = convs()
    *batches, x = (torch.rand(5, 3, 90, 70).contiguous(memory_format=layout) for _ in range(3))
    fast = int8(model, batches)
    with pytest.warns(torchweld.AccuracyWarning, match="of the input of layer '0'"):
        report = assert_true(fast, model, x - 0.3)
    assert report.clipping["0"] == pytest.approx(0.3, abs=0.03)


DRIFTS = {
    "shrunk": (lambda x: x.abs() * 255, lambda x: x.abs()),
    "moved": (lambda x: x + 20, lambda x: x),
    "constant before": (lambda x: torch.where(torch.arange(16) >= 4, x, 30.0), lambda x: x),
}


@pytest.mark.parametrize("way", ["native", "onednn", "loaded"])
@pytest.mark.parametrize("drift", DRIFTS)
def test_a_linear_layers_input_is_watched_though_nothing_clips(drift, way, tmp_path):
    model, (before, after) = mlp(), DRIFTS[drift]
    fast = int8(model, map(before, rows(8)), engine="onednn" if way == "onednn" else "native")
    fast = _served(fast, way, tmp_path)
    for count in range(2, 40):
        fast(before(torch.randn(count * 30, 16)))
    usual = torchweld.explain(fast)
    assert "the calibration data" in usual.measured_on and precisions_of(fast).count("int8") >= 3
    x = after(torch.randn(700, 16))
    if way == "loaded":  # whose figure leaves out the weights' own rounding
        with warnings.catch_warnings(action="ignore"):
            fast(x)
        assert torchweld.explain(fast).clipped_calls == usual.clipped_calls + (drift != "shrunk")
        return
    with pytest.warns(torchweld.AccuracyWarning, match=LEFT):
        assert assert_true(fast, model, x).error > 3 * usual.error


def test_an_image_far_below_its_range_is_measured_and_a_blank_one_is_not(eager_runs):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.ReLU(), nn.Conv2d(16, 8, 1, bias=False)).eval()
    fast, (x,) = int8(model, [each * 255 for each in images()]), images(1)
    fast(x * 0)
    assert len(eager_runs) == 1
    with pytest.warns(torchweld.AccuracyWarning, match="the input of layer '0' was only about"):
        assert assert_true(fast, model, x * 4).error > 0.3


def test_a_few_wild_values_are_measured():
    model, (x,) = convs(), images(1)
    fast = int8(model, images())
    x[0, 0, 5, 5] = 200
    with pytest.warns(torchweld.AccuracyWarning, match=LEFT):
        assert assert_true(fast, model, x).error > 0.5


def test_new_weights_that_push_an_inner_layer_out_of_range_are_caught():
    model, (x,) = convs(), images(1)
    fast = int8(model, images())
    model[0].weight.mul_(5)
    with pytest.warns(torchweld.AccuracyWarning, match="of the input of layer '2'"):
        assert assert_true(fast, model, x).error > 0.2


class _Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = convs(), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layers(x)


@pytest.mark.parametrize("way", ["optimized", "loaded"])
def test_a_call_that_writes_is_never_made_twice(way, tmp_path):
    model, (x,) = _Counting().eval(), images(1)
    fast = _served(int8(model, images()), way, tmp_path)
    with pytest.warns(torchweld.AccuracyWarning, match=LEFT):
        real = error(fast(x * 4), model.layers(x * 4))
    fast(x * 4)
    tolerance = 5e-3 if way == "loaded" else 1e-3  # whose figure leaves out the weights' own rounding
    assert fast.calls == 2 and torchweld.explain(fast).error == pytest.approx(real, rel=tolerance)


def test_a_model_saved_after_its_weights_changed_claims_no_error(tmp_path):
    """Against the file's rounded weights, it would seem smaller than it is."""
    model, (x,) = mlp(), rows(1)
    fast = int8(model, rows())
    model[2].weight.neg_()
    loaded = _served(fast, "loaded", tmp_path)
    assert error(loaded(x), model(x)) < 0.05 and torchweld.explain(loaded).error is None


class _Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = convs()

    def forward(self, x):
        return self.layers(x if x.abs().sum() > 0 else -x)


def test_graphs_of_dynamo_are_measured_too():
    model, (x,) = _Branching().eval(), images(1)
    fast = int8(model, images())
    assert "the calibration data" in torchweld.explain(fast).measured_on
    model.layers[2].weight.neg_()
    assert_true(fast, model, x)
    with pytest.warns(torchweld.AccuracyWarning, match=LEFT):
        assert_true(fast, model, x * 4)

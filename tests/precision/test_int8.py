import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchweld
from tests.support.precision import conv_net, error, images, layers_of, mlp, precisions_of, rows
from torchweld._codegen.primitives import cost_of
from torchweld._ir import compute
from torchweld._passes import pipeline


def int8(model, calibration=None, **options):
    return torchweld.optimize(model, dtype=torch.int8, calibration=calibration, **options)


@pytest.mark.parametrize("row", ["avx512_vnni", "avx2"])
@pytest.mark.parametrize("observer", ["min_max", "moving_average", "histogram"])
def test_a_convolutional_net_stays_in_int8(row, observer, use_isa):
    use_isa(row)
    model, (x,) = conv_net(), images(1)
    fast = int8(model, images(8), observer=observer)
    assert error(fast(x), model(x)) < 4e-2
    report = torchweld.explain(fast)
    assert precisions_of(fast) == ["int8"] * 8
    # Besides the layers: one conversion, a pool on bytes, and the result's change of layout.
    assert [step.precision for step in report.steps if step not in layers_of(fast)] == ["uint8", "uint8", "fp32"]
    assert 1e-4 < report.error < 4e-2
    assert f"{report.error:.2g}" in str(report)


def test_without_calibration_each_token_has_its_own_scale():
    model = nn.Linear(64, 32, bias=False).eval()
    x = torch.randn(6, 64) * torch.tensor([1e-6, 1e-2, 1, 1e3, 1e9, 0]).view(-1, 1)
    fast = int8(model)
    actual, expected = fast(x), model(x)
    assert all(error(actual[token], expected[token]) < 3e-2 for token in range(5))
    assert not actual[5].any()
    assert precisions_of(fast) == ["int8"]


def test_without_calibration_convolutions_stay_in_fp32():
    fast = int8(conv_net())
    fast(*images(1))
    assert set(precisions_of(fast)) == {"fp32"}


def test_balancing_survives_channels_of_very_different_size():
    sizes, model = torch.logspace(-1, 1.5, 32), nn.Linear(32, 16).eval()
    model.weight /= sizes
    *batches, x = (torch.randn(64, 32) * sizes for _ in range(5))
    with warnings.catch_warnings(action="ignore"):
        plain = error(int8(model)(x), model(x))
    assert error(int8(model, batches)(x), model(x)) < min(plain / 4, 5e-2)


def test_the_bias_is_corrected_for_the_weights_rounding():
    model = nn.Conv1d(64, 32, 1).eval()
    *batches, x = (torch.rand(4, 64, 500) + 4 for _ in range(3))
    missed = int8(model, batches)(x) - model(x)
    assert missed.mean((0, 2)).abs().max() < missed.std() / 4


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("build", "inputs"), [(mlp, rows), (conv_net, images)])
def test_a_non_finite_input_never_becomes_a_number(bad, build, inputs):
    model, (x,) = build(), inputs(1)
    fast = int8(model, inputs())
    x.view(-1)[5] = bad
    lost = ~model(x).isfinite()
    assert lost.any()
    assert not fast(x)[lost].isfinite().any()


def test_new_weights_are_quantised_again():
    model, (x,) = mlp(), rows(1)
    fast = int8(model, rows())
    before = fast(x)
    model[4].weight.neg_()
    assert error(fast(x), model(x)) < 4e-2 < error(before, model(x))


class _TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 8)

    def forward(self, x, shift=0.0):
        return self.layer(x + shift)


def test_every_form_of_batch_gives_the_same_recipe():
    model, batches = _TwoInputs().eval(), rows()
    forms = (
        batches,
        ((x, 0.0) for x in batches),
        [{"x": x} for x in batches],
        DataLoader(TensorDataset(torch.cat(batches)), batch_size=20),
    )
    first, *others = (torchweld.recipe_of(int8(model, form)) for form in forms)
    assert first.precisions == {"layer": "int8"}
    assert all(other == first for other in others)


class _OneTouchyLayer(nn.Module):
    """The touchy layer's result is a small difference of large weights."""

    def __init__(self):
        super().__init__()
        self.first, self.touchy, self.last = nn.Linear(16, 16), nn.Linear(32, 16), nn.Linear(16, 8)
        large = torch.randn(16, 16) * 30
        self.touchy.weight.data += torch.cat([large, -large], 1)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(self.touchy(torch.cat([hidden, hidden], 1)))


def test_a_large_error_draws_a_warning():
    with pytest.warns(torchweld.AccuracyWarning, match="on the calibration data"):
        int8(_OneTouchyLayer().eval(), rows())
    with pytest.warns(torchweld.AccuracyWarning, match="on the first call"):
        int8(_OneTouchyLayer().eval())(*rows(1))


@pytest.mark.parametrize("metric", [None, lambda exact, lowered: error(lowered, exact)])
def test_max_error_spares_only_the_sensitive_layer(metric):
    model, batches = _OneTouchyLayer().eval(), rows()
    with warnings.catch_warnings(action="error", category=torchweld.AccuracyWarning):
        fast = int8(model, batches, max_error=0.04, metric=metric)
    assert torchweld.recipe_of(fast).precisions == {"first": "int8", "touchy": "fp32", "last": "int8"}
    assert error(fast(torch.cat(batches)), model(torch.cat(batches))) <= 0.04
    assert precisions_of(fast) == ["int8", "fp32", "int8"]
    assert torchweld.explain(fast).error <= 0.04


def test_a_bound_out_of_reach_is_reported():
    with pytest.warns(torchweld.AccuracyWarning, match="holds only with every layer in fp32"):
        int8(mlp(), rows(), max_error=1e-5)
    with pytest.warns(torchweld.AccuracyWarning, match="cannot be met: the error is 1 even"):
        int8(mlp(), rows(), max_error=0.5, metric=lambda *_: 1.0)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "calibration set is empty"),
        ({"calibration": [torch.ones(2, 16), torch.full((2, 16), torch.nan)]}, ValueError, "batch 1 holds NaN"),
        ({"calibration": [torch.full((2, 16), torch.inf)]}, ValueError, "layer '0' holds NaN or infinity"),
        ({"calibration": torch.ones(2, 16)}, TypeError, r"try \[batch\]"),
        ({"calibration": ["text"]}, TypeError, "batch 0 is a str"),
        ({"calibration": [(torch.ones(2, 16), torch.ones(2))]}, TypeError, "labels too"),
        ({"max_error": 0.1}, ValueError, "needs calibration="),
        ({"calibration": [], "max_error": torch.nan}, ValueError, "not a number of zero or more"),
        ({"calibration": [], "metric": error}, ValueError, "needs max_error="),
        ({"calibration": [], "recipe": "file"}, ValueError, "not both"),
        ({"calibration": [], "dtype": None}, ValueError, "needs dtype="),
        ({"dtype": torch.float16}, ValueError, "dtype=torch.float16 is not one of"),
        ({"observer": "mean"}, ValueError, "observer='mean' is not one of"),
        ({"engine": "fast"}, ValueError, "engine='fast' is not one of"),
    ],
)
def test_bad_options_name_their_cause(options, kind, message):
    with pytest.raises(kind, match=message):
        torchweld.optimize(mlp(), **{"dtype": torch.int8, **options})


def test_calibration_in_train_mode_is_refused():
    with pytest.raises(ValueError, match="train mode"):
        int8(mlp().train(), rows())


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (8, 1), (8, 8), (8, 2)])
def test_worst_case_layers_do_not_saturate_on_avx2(channels, groups, use_isa):
    use_isa("avx2")
    model, x = nn.Conv1d(channels, 8, 4, groups=groups, bias=False).eval(), torch.ones(1, channels, 9)
    model.weight.fill_(1)
    fast = int8(model, [torch.cat([x, -0.0 * x])])
    torch.testing.assert_close(fast(x), model(x))
    assert precisions_of(fast) == ["int8"]


@pytest.mark.parametrize("between", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.Identity(), nn.Tanh()], ids=str)
def test_the_results_scale_joins_the_epilogues_constants(between, monkeypatch):
    def first_layer(fast):
        result = fast(x)
        graph = fast.forward.compiled()[0].latest.graph
        return result, next(node for node in graph.nodes if node.target is compute.conv).args[3]

    model, (x, *batches) = nn.Sequential(nn.Conv2d(3, 70, 3), between, nn.Conv2d(70, 8, 1)).eval(), images(5)
    model[0].weight *= 5
    folded, formula = first_layer(int8(model, batches, engine="native"))
    monkeypatch.setattr(pipeline, "fold_result_scales", lambda graph: None)
    plain, longer = first_layer(int8(model, batches, engine="native"))
    assert error(folded, plain) < 1e-3
    assert (cost_of(formula) < cost_of(longer)) == (type(between) not in (nn.Tanh, nn.LeakyReLU))


@pytest.mark.parametrize("engine", ["native", "onednn"])
@pytest.mark.parametrize("make", [lambda: nn.Linear(64, 64), lambda: nn.Conv1d(64, 8, 3), lambda: nn.Conv1d(5, 8, 7)])
def test_weights_of_one_sign_and_the_largest_inputs_do_not_overflow_without_vnni(make, engine, use_isa):
    use_isa("avx2")
    model = make().eval()
    model.weight.fill_(0.5)
    x = torch.ones(2, model.weight.shape[1], 64)
    fast = int8(model, [x, torch.zeros_like(x)], engine=engine)
    assert error(fast(x), model(x)) < 4e-2
    assert precisions_of(fast) == ["int8"]

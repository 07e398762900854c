"""Calibrated int8 rounds a linear layer's weights so that their errors cancel on inputs like the calibration's."""

import json

import pytest
import torch
from torch import nn

import torchweld
from tests.support.precision import error
from torchweld._ir import compute
from torchweld._ir.compute import SUM
from torchweld._passes.lowering.elementwise import gelu
from torchweld._passes.rough import with_rough_gelu
from torchweld._quant import scales


@pytest.fixture
def layer():
    torch.manual_seed(0)
    with torch.no_grad():
        yield nn.Linear(150, 70).eval()


def correlated(count):
    mixing = torch.randn(12, 150, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 12) @ mixing + 0.1 * torch.randn(count, 150)


def edited(fast, path, **fields):
    torchweld.recipe_of(fast).save(path)
    document = json.loads(path.read_text())
    document["layers"][""] = {
        key: value for key, value in (document["layers"][""] | fields).items() if value is not None
    }
    path.write_text(json.dumps(document))
    return path


def test_it_beats_plain_rounding_also_after_the_weights_change(layer, use_isa, tmp_path):
    use_isa("avx2")
    fast, x = torchweld.optimize(layer, dtype=torch.int8, calibration=[correlated(3000)] * 2), correlated(99)
    again = torchweld.optimize(layer, recipe=edited(fast, tmp_path / "whole.json"))
    plain = torchweld.optimize(layer, recipe=edited(fast, tmp_path / "plain.json", deviation=None, loadings=None))
    for _ in range(2):
        assert torch.equal(again(x), fast(x)) and error(fast(x), layer(x)) < 0.6 * error(plain(x), layer(x))
        layer.weight.normal_()


def test_no_sum_overflows_and_zeros_stay(layer, use_isa, monkeypatch):
    use_isa("avx2")
    layer.weight.uniform_(0.9, 1)[:, ::7] = 0
    found, steps = [], scales.filter_steps
    monkeypatch.setattr(scales, "filter_steps", lambda *args: steps(*args) * 0.95)  # so that the bound binds
    monkeypatch.setattr(
        scales, "row_sums", lambda rounded, sums=scales.row_sums: found.append(rounded) or sums(rounded)
    )
    torchweld.optimize(layer, dtype=torch.int8, calibration=[correlated(500)])
    assert found[0][:, :144].view(70, -1, 4, 2, 2).sum((2, 4)).max() == 32767 // scales.CHAINED_TOKEN_TOP
    assert not found[0][:, ::7].any()


@pytest.mark.parametrize("kind", ["centred", "after an activation"])
def test_inputs_at_the_top_of_their_range_overflow_no_sum(layer, use_isa, kind):
    use_isa("avx2")
    layer.weight.uniform_(0.9, 1)
    seen = torch.randn(500, 150) if kind == "centred" else torch.randn(500, 150).relu().square()
    fast = torchweld.optimize(layer, dtype=torch.int8, calibration=[seen])
    x = torch.tensor([[1.0], [1e3], [1e30]]).repeat(1, 150)
    x[:, -1] = 0
    torch.testing.assert_close(fast(x), layer(x), rtol=0.02, atol=0)
    assert {step.precision for step in torchweld.explain(fast).steps if "addmm" in step.operators} == {"int8"}


def test_a_channel_with_large_weights_gets_finer_steps(layer):
    ones = torch.ones(150)
    layer.weight[:, 0] *= 9
    steps = scales.token_steps(ones, ones, [layer.weight])
    assert steps[0] < steps[1:].min() / 2.5
    for scale in (1e-25, 1e25):  # whose squares float32 lacks
        scaled = scales.token_steps(ones * scale, ones * scale, [layer.weight * scale])
        torch.testing.assert_close(scaled / scale, steps)


@pytest.mark.parametrize(
    "fields",
    [
        {"loadings": "?"},
        {"loadings": "AAAA"},
        {"loadings": 600},
        {"deviation": [1]},
        {"deviation": None},
        {"count": -1},
    ],
    ids=str,
)
def test_a_broken_recipe_is_refused(layer, fields, tmp_path):
    fast = torchweld.optimize(layer, dtype=torch.int8, calibration=[correlated(100)])
    with pytest.raises(torchweld.RecipeError, match="layer '"):
        torchweld.Recipe.load(edited(fast, tmp_path / "recipe.json", **fields))


def test_rare_large_values_after_an_activation_leave_the_small_ones_alone(layer):
    def sparse(count):
        return torch.randn(count, 150).exp().square() * (torch.rand(count, 150) < 0.03) - 1e-3

    layer.weight[:, :3] *= 0.01
    layer.bias.zero_()
    fast, x = torchweld.optimize(layer, dtype=torch.int8, calibration=[sparse(2000)]), sparse(50)
    x[:, 0], x[0, 1] = 30, torch.nan
    result = fast(x)
    assert result[0].isnan().all() and error(result[1:], layer(x)[1:]) < 0.03


def test_the_rough_gelu_is_near_the_true_one():
    x, formula = torch.cat([torch.linspace(-50, 50, 9999), torch.tensor([torch.nan, torch.inf])]), gelu(SUM)
    rough = with_rough_gelu(formula)
    assert not rough.uses("normal_cdf")
    result = compute.map_reduce(rough, [x], x.shape, (), False)
    torch.testing.assert_close(result, x * torch.special.ndtr(x), atol=3e-4, rtol=1e-6, equal_nan=True)


def test_a_short_calibration_leaves_room_above_an_activation(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 16, 1), nn.ReLU(), nn.Conv1d(16, 16, 1)).eval()
    x = torch.randn(1, 4, 40)
    fast = torchweld.optimize(model, dtype=torch.int8, calibration=[x])
    fast = torchweld.optimize(model, recipe=torchweld.recipe_of(fast).with_precisions({"0": "fp32"}))
    with torch.no_grad():
        assert error(fast(x * 1.4), model(x * 1.4)) < 0.02 and torchweld.explain(fast).clipped_calls == 0

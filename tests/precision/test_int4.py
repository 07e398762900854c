"""int4, and int8 with a scale for each group, from `optimize` to files."""

import json

import pytest
import torch
from torch import nn

import torchweld
from tests.support.precision import conv_net, error, images, precisions_of
from torchweld._codegen.isa import ISAS

pytestmark = pytest.mark.filterwarnings("ignore::torchweld.AccuracyWarning")


def mlp():
    return nn.Sequential(nn.Linear(96, 128), nn.GELU(), nn.Linear(128, 70), nn.ReLU(), nn.Linear(70, 8)).eval()


def correlated(count=4):
    """As in a network, most of the variance lies in a few directions."""
    mixing = torch.randn(96, 96, generator=torch.Generator().manual_seed(1)) * torch.logspace(0, -2, 96)[:, None]
    return [torch.randn(100, 96) @ mixing for _ in range(count)]


def int4(model, **options):
    return torchweld.optimize(model, dtype=torch.int4, **options)


@pytest.mark.parametrize("name", ISAS)
def test_the_last_layer_keeps_eight_bits(name, use_isa):
    use_isa(name)
    model, x = mlp(), torch.randn(3, 96)
    fast = int4(model)
    assert 0.01 < error(fast(x), model(x)) < 0.12
    assert precisions_of(fast) == ["int4", "int4", "int8"]


def test_an_outlier_coarsens_only_its_own_group():
    model, x = nn.Linear(512, 64, bias=False).eval(), torch.randn(8, 512)
    model.weight[:, 7], x[:, 7] = 0, 100
    assert error(torchweld.optimize(model, dtype=torch.int8)(x), model(x)) < 0.1


@pytest.mark.parametrize("engine", ["native", "aten", "onednn"])
def test_siblings_with_and_without_a_bias(engine):
    class Siblings(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.head = nn.Linear(96, 32), nn.Linear(96, 32, bias=False), nn.Linear(32, 8)

        def forward(self, x):
            return self.head(torch.maximum(self.a(x), self.b(x)).cumsum(0))

    model, x = Siblings().eval(), torch.randn(5, 96)
    assert error(int4(model, engine=engine)(x), model(x)) < 0.12


def test_calibration_compensates_errors():
    model, (*batches, unseen) = mlp(), correlated(5)
    calibrated = int4(model, calibration=batches)
    assert error(calibrated(unseen), model(unseen)) < 0.6 * error(int4(model)(unseen), model(unseen))
    assert precisions_of(calibrated) == ["int4", "int4", "int8"]


def test_a_weight_that_changes_after_calibration_is_rounded_anew():
    model, batches = mlp(), correlated()
    fast = int4(model, calibration=batches)
    before = fast(batches[0])
    model[0].weight.data.neg_()
    assert error(fast(batches[0]), model(batches[0])) < 0.12 < error(before, model(batches[0]))
    model[0].weight.data.neg_()
    assert torch.equal(fast(batches[0]), before)


def test_inputs_that_are_all_zero_teach_nothing():
    model, x = mlp(), torch.randn(3, 96)
    assert error(int4(model, calibration=[torch.zeros(4, 96)])(x), model(x)) < 0.3


def test_convolutions_get_eight_bits():
    model, batches = conv_net(), images()
    fast = int4(model, calibration=batches)
    assert error(fast(batches[0]), model(batches[0])) < 0.04 and set(precisions_of(fast)) == {"int8"}


def test_a_bound_on_the_error():
    model, batches = mlp(), correlated()
    loose = torchweld.explain(int4(model, calibration=batches)).error
    fast = int4(model, calibration=batches, max_error=0.8 * loose)
    assert torchweld.explain(fast).error <= 0.8 * loose
    assert {"int4", "fp32"} <= set(torchweld.recipe_of(fast).precisions.values())


@pytest.fixture
def saved_recipe(tmp_path):
    model, batches = mlp(), correlated()
    fast = int4(model, calibration=batches)
    torchweld.recipe_of(fast).save(tmp_path / "recipe.json")
    return model, fast, batches[0], tmp_path / "recipe.json"


def test_a_recipe_keeps_the_compensated_weights(saved_recipe):
    model, fast, x, path = saved_recipe
    assert json.loads(path.read_text())["version"] == 2
    assert torchweld.Recipe.load(path) == torchweld.recipe_of(fast)
    assert torch.equal(torchweld.optimize(model, recipe=path)(x), fast(x))


def test_a_recipe_whose_weights_are_altered_or_missing(saved_recipe):
    *_, path = saved_recipe
    (weights,) = path.parent.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(torchweld.RecipeError, match="was altered"):
        torchweld.Recipe.load(path)
    weights.unlink()
    with pytest.raises(torchweld.RecipeError, match="not a file beside it"):
        torchweld.Recipe.load(path)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_saved_model_gives_the_same_bits(calibrated, tmp_path):
    model, batches = mlp(), correlated()
    fast = int4(model, calibration=batches if calibrated else None)
    expected = fast(batches[0])
    torchweld.save(fast, tmp_path / "first.weld")
    torchweld.save(torchweld.load(tmp_path / "first.weld"), tmp_path / "second.weld")
    loaded = torchweld.load(tmp_path / "second.weld")
    assert torch.equal(loaded(batches[0]), expected) and precisions_of(loaded) == ["int4", "int4", "int8"]

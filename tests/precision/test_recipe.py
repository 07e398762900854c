import json
from pathlib import Path

import pytest
import torch
from torch import nn

import torchweld
from tests.support.precision import conv_net, error, images, mlp, precisions_of, rows


@pytest.fixture
def saved(tmp_path):
    model, path = mlp(), tmp_path / "recipe.json"
    torchweld.recipe_of(torchweld.optimize(model, dtype=torch.int8, calibration=rows())).save(path)
    return model, path


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_a_saved_recipe_gives_the_same_bits_and_works_on_another_cpu(tmp_path, use_isa):
    use_isa("avx512_vnni")
    model, (x,), path = conv_net(), images(1), tmp_path / "recipe.json"
    fast = torchweld.optimize(model, dtype=torch.int8, calibration=images())
    torchweld.recipe_of(fast).save(path)
    assert torch.equal(torchweld.optimize(model, recipe=path)(x), fast(x))
    use_isa("avx2")
    elsewhere = torchweld.optimize(model, dtype=torch.int8, recipe=str(path))
    assert error(elsewhere(x), model(x)) < 4e-2
    assert set(precisions_of(elsewhere)) == {"int8"}


def test_edits_take_effect(saved, use_isa):
    use_isa("avx2")
    model, path = saved

    def change(document):
        document["layers"]["0"]["scaling"] = "static"
        document["layers"]["2"]["precision"] = "bf16"
        del document["layers"]["4"]

    edit(path, change)
    fast, (x,) = torchweld.optimize(model, recipe=path), rows(1)
    assert error(fast(x), model(x)) < 4e-2
    assert precisions_of(fast) == ["int8", "bf16 widened", "fp32"]
    assert torchweld.Recipe.load(path).with_precisions({"0": "fp32"}).precisions == {"0": "fp32", "2": "bf16"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it_reads_the_same(saved, encoding):
    _, path = saved
    original = torchweld.Recipe.load(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True), encoding, newline="\r\n")
    assert torchweld.Recipe.load(path) == original


def test_a_file_of_version_1_still_opens():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU(), nn.Linear(4, 2)).eval()
    fast = torchweld.optimize(model, recipe=Path(__file__).parents[1] / "data" / "recipe-v1.json")
    x = torch.rand(5, 2, 4) * 2 - 1
    assert error(fast(x), model(x)) < 4e-2
    assert precisions_of(fast) == ["int8", "int8"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "has version 3"),
        (lambda d: d.pop("format"), "not a recipe"),
        (lambda d: d.update(layers=[]), '"layers" must be an object'),
        (lambda d: d["layers"]["2"].update(precision="int3"), "layer '2' has 'int3'"),
        (lambda d: d["layers"]["2"].update(precison="fp32"), "layer '2' has an unknown field 'precison'"),
        (lambda d: d["layers"]["2"].pop("high"), "layer '2' lacks the field 'high'"),
        (lambda d: d["layers"]["2"]["low"].pop(), "as many numbers"),
        (lambda d: d["layers"]["0"].update(mean=[float("nan")] * 16), "'mean' of layer '0' holds nan"),
        (lambda d: d["layers"]["0"].update(low=[1e9] * 16), "'low' above its 'high'"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(saved, change, message):
    model, path = saved
    edit(path, change)
    with pytest.raises(torchweld.RecipeError, match=message) as caught:
        torchweld.optimize(model, recipe=path)
    assert str(path) in str(caught.value)


def test_a_cut_file_and_a_repeated_key_are_refused(saved):
    _, path = saved
    text = path.read_text()
    path.write_text(text[:300])
    with pytest.raises(torchweld.RecipeError, match="not valid JSON"):
        torchweld.Recipe.load(path)
    path.write_text(text.replace('"precision": "int8",', '"precision": "fp32", "precision": "int8",', 1))
    with pytest.raises(torchweld.RecipeError, match="'precision' stands twice"):
        torchweld.Recipe.load(path)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: mlp(width=48), r"layer '0' has a weight of \(48, 16\)"),
        (lambda: mlp()[:3], "has no module '4'"),
        (lambda: mlp().append(nn.Linear(8, 8)), "parameters, and this one has"),
    ],
)
def test_a_recipe_for_another_model_is_refused(saved, other, message):
    with pytest.raises(torchweld.RecipeError, match=f"is for another model.*{message}"):
        torchweld.optimize(other(), recipe=saved[1])


def test_a_model_without_a_recipe_says_so():
    with pytest.raises(ValueError, match="no recipe"):
        torchweld.recipe_of(torchweld.optimize(mlp()))


class _Branching(nn.Module):
    """Dynamo compiles its forward as a frame of its own, once for all instances."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return self.layer(x if x.abs().sum() > 0 else -x)


def test_layers_keep_their_paths_under_dynamo():
    model, (x,) = nn.Sequential(_Branching(), nn.Sequential(_Branching())).eval(), rows(1)
    recipe = torchweld.recipe_of(torchweld.optimize(model, dtype=torch.int8, calibration=rows()))
    assert recipe.precisions == {"0.layer": "int8", "1.0.layer": "int8"}
    fast = torchweld.optimize(model, recipe=recipe)
    assert error(fast(x), model(x)) < 4e-2
    assert precisions_of(fast) == ["int8", "int8"]

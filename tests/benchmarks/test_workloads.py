"""The data, and the models that need no download."""

import pytest
import torch

from benchmarks import data, models, tensors
from benchmarks.inputs import as_arguments


def test_calibration_sees_nothing_that_is_evaluated():
    assert set(data.PHOTOGRAPHS["calibration"]).isdisjoint(data.PHOTOGRAPHS["evaluation"])
    assert set(data.sentences("calibration")).isdisjoint(data.sentences("evaluation"))
    assert min(len(data.sentences(split)) for split in data.PHOTOGRAPHS) >= 300


@pytest.mark.parametrize("split", data.PHOTOGRAPHS)
def test_crops_are_distinct_and_repeatable(split):
    crops = data.crops(split, 12, 32)
    assert crops.shape == (12, 3, 32, 32)
    assert 0 <= crops.min() < crops.max() <= 1
    assert len(crops.unique(dim=0)) == 12
    assert torch.equal(crops, data.crops(split, 12, 32))


@pytest.mark.parametrize("name", ["mobilenetv2", "hifigan", "unet", "regnet"])
@torch.no_grad()
def test_random_weights_give_outputs_that_follow_the_input(name):
    model, args, kwargs = models.load(name)
    other_args, _ = as_arguments(models.MODELS[name].inputs.batches("evaluation", 2)[1])
    (output,), (other,) = tensors.leaves(model(*args, **kwargs)), tensors.leaves(model(*other_args))
    assert 0.1 < output.std() < 1
    assert (output - other).norm() > 0.1 * output.norm()


def test_a_batch_holds_distinct_samples_and_calibration_has_its_shape():
    _, (example,), _ = models.load("unet", batch=5)
    batches = [batch for (batch,) in models.calibration("unet", batch=5)]
    assert len(example.unique(dim=0)) == 5
    assert {batch.shape for batch in batches} == {example.shape}
    assert len(torch.cat(batches).unique(dim=0)) >= models.CALIBRATION_BATCHES


def test_random_weights_ignore_the_callers_seed():
    weights = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        weights.append(models.load("unet")[0].state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)

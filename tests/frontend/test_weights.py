"""The next call uses the weights as they are now."""

import copy

import peft
import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, both_entry_points


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).eval()


def images():
    return torch.randn(2, 3, 4, 4)


def step(optimizer, **options):
    def change(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer(model.parameters(), lr=0.1, **options).step()

    return change


def gather_statistics(model):
    model.train()(images() + 3)
    model.eval()


def gather_statistics_uncounted(model):
    nn.functional.batch_norm(torch.randn(5, 4) + 3, model[1].running_mean, model[1].running_var, training=True)


SHARED_CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(convnet().state_dict()),
    "in place": lambda model: model[0].weight[1].mul_(3),
    "new data": lambda model: setattr(model[4].weight, "data", torch.randn(2, 16)),
    "vector_to_parameters": lambda model: nn.utils.vector_to_parameters(torch.randn(154), model.parameters()),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "sgd": step(torch.optim.SGD),
    "fused adam": step(torch.optim.Adam, fused=True),
    "statistics": gather_statistics,
    "uncounted statistics": gather_statistics_uncounted,
}
OWN_CHANGES = {
    "assign": lambda model: model.load_state_dict(convnet().state_dict(), assign=True),
    "new parameter": lambda model: setattr(model[4], "bias", nn.Parameter(torch.ones(2))),
    "no bias": lambda model: setattr(model[0], "bias", None),
    "new layer": lambda model: model.__setitem__(4, nn.Linear(16, 5).eval()),
    "one more layer": lambda model: model.append(nn.Tanh().eval()),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(model[4]).eval(),
}


@both_entry_points
@pytest.mark.parametrize("change", SHARED_CHANGES)
@torch.no_grad()
def test_a_change_to_the_original_shows(change, entry):
    model = convnet()
    fast = entry(model)
    for _ in range(3):
        assert_same_call(fast, model, images())
        SHARED_CHANGES[change](model)
    assert_kernels_ran(fast)


@pytest.mark.parametrize("change", SHARED_CHANGES | OWN_CHANGES)
@torch.no_grad()
def test_a_change_to_the_optimized_model_shows(change):
    eager = convnet()
    fast = torchweld.optimize(copy.deepcopy(eager))
    fast(images())
    for model in (eager, fast):
        torch.manual_seed(1)
        (SHARED_CHANGES | OWN_CHANGES)[change](model)
    assert_same_call(fast, eager, images())
    assert_kernels_ran(fast)


@torch.no_grad()
def test_replacing_the_weights_often_stays_on_kernels():
    fast = torchweld.optimize(nn.Linear(3, 2).eval())
    for _ in range(20):
        other = nn.Linear(3, 2)
        fast.load_state_dict(other.state_dict(), assign=True)
        assert_same_call(fast, other, torch.randn(2, 3))
    assert torchweld.explain(fast).fallbacks == []


def test_a_model_built_under_inference_mode():
    with torch.inference_mode():
        model = convnet()
        fast = torchweld.optimize(model)
        assert_same_call(fast, model, images())
        model[0].weight.mul_(2)
        assert_same_call(fast, model, images())
    with torch.no_grad():
        assert_same_call(fast, model, images())
    assert_kernels_ran(fast)


@torch.no_grad()
def test_another_dtype_and_back():
    eager = convnet()
    fast = torchweld.optimize(copy.deepcopy(eager))
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
        x = images().to(dtype)
        assert_same(fast.to(dtype)(x), eager.to(dtype)(x), 0.03 if dtype == torch.bfloat16 else 1e-4)
    assert_kernels_ran(fast)


@pytest.mark.parametrize("merged", [0, 1], ids=["the original", "the optimized model"])
@torch.no_grad()
def test_an_adapter_that_is_merged_on_one_model_counts_once_in_both(merged):
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(nn.Sequential(nn.Linear(16, 16)), config).eval(), torch.randn(4, 16)
    both = model, torchweld.optimize(model)
    expected = both[1](x)
    for change in (both[merged].merge_adapter, both[1 - merged].unmerge_adapter):
        change()
        torch.testing.assert_close([each(x) for each in both], [expected] * 2)

"""Kinds of fault that other optimizers have shipped, through both entry points."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, both_entry_points
from tests.support.field_cases import CASES


@both_entry_points
@pytest.mark.parametrize("name", CASES)
def test_case(name, entry):
    (eager, _), (model, args) = CASES[name](), CASES[name]()
    fast = entry(model)
    for gradients in (False, False, True, True):
        with torch.set_grad_enabled(gradients):
            assert_same_call(fast, eager, *args)
    assert_same(model.state_dict(), eager.state_dict())
    if name != "empty_batch":
        assert_kernels_ran(fast)


@both_entry_points
def test_reloaded_weights_are_used(entry):
    model, args = CASES["reload_weights"]()
    other, fast = copy.deepcopy(model), entry(model)
    for tensor in other.state_dict().values():
        tensor.mul_(2)
    fast(*args)
    getattr(fast, "_orig_mod", fast).load_state_dict(other.state_dict())
    assert_same_call(fast, other, *args)
    assert_kernels_ran(fast)


@both_entry_points
@torch.no_grad()
def test_outputs_outlive_the_next_call(entry):
    model, (x,) = CASES["outputs_outlive_next_call"]()
    fast = entry(model)
    results = [fast(x), fast(-x), fast(x * 2)]
    assert_same(results, [model(x), model(-x), model(x * 2)])
    assert_kernels_ran(fast)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.05)])
@torch.no_grad()
def test_weight_norm_in_low_precision_stays_near_fp32(dtype, tolerance):
    model, (x,) = CASES["weight_norm_low_precision"]()
    expected = model(x)
    actual = torchweld.optimize(model.to(dtype))(x.to(dtype))
    assert_same(pytree.tree_map(torch.Tensor.float, actual), expected, tolerance)

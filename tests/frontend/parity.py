"""Holds an optimized model to eager's behaviour."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import torchweld
from tests.support import last_call


def with_torch_compile(model):
    torch.compiler.reset()
    gc.collect()  # `explain` can take a graph whose weights are gone for this model's
    return torch.compile(model, backend="torchweld")


both_entry_points = pytest.mark.parametrize(
    "entry", [torchweld.optimize, with_torch_compile], ids=["optimize", "compile"]
)


def net(forward, **parts):
    """A model in eval mode with this forward. Plain tensors become buffers."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if type(part) is torch.Tensor:
            model.register_buffer(name, part)
        else:
            setattr(model, name, part)
    return model.eval()


def _strides_that_matter(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]


def assert_same(actual, expected, tolerance=1e-4):
    (got, got_structure), (wanted, wanted_structure) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert got_structure == wanted_structure, (actual, expected)
    for a, b in zip(got, wanted):
        if not isinstance(b, torch.Tensor):
            assert (type(a), a) == (type(b), b), (a, b)
            continue
        assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad), (a, b)
        assert _strides_that_matter(a) == _strides_that_matter(b), (a.shape, a.stride(), b.stride())
        scale = b.detach().double().nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        atol, rtol = (tolerance * scale, tolerance) if b.is_floating_point() else (0, 0)
        torch.testing.assert_close(a, b, atol=atol, rtol=rtol, equal_nan=True)


def assert_same_call(fast, eager, *args, **kwargs):
    """The results agree, and so do the arguments afterwards."""
    own_args, own_kwargs = copy.deepcopy((args, kwargs))
    expected = eager(*own_args, **own_kwargs)
    assert_same(fast(*args, **kwargs), expected)
    assert_same((args, kwargs), (own_args, own_kwargs))


def assert_same_error(fast, eager, *args, **kwargs):
    with pytest.raises(Exception) as expected:
        eager(*args, **kwargs)
    with pytest.raises(expected.type) as actual:
        fast(*args, **kwargs)
    assert str(actual.value) == str(expected.value)


def reasons(fast):
    return [f"{'+'.join(step.operators)}: {step.reason}" for step in torchweld.explain(fast).fallbacks]


def assert_kernels_ran(fast):
    """In the latest call."""
    assert last_call.native_runs(fast), reasons(fast)


def assert_only_kernels_ran(fast):
    assert reasons(fast) == [], reasons(fast)
    assert_kernels_ran(fast)


def traces(caplog):
    return sum(record.getMessage().startswith("tracing") for record in caplog.records)

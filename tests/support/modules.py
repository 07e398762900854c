"""Compares `torchweld.optimize` with eager on small modules and functions."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchweld
from tests.support.harness import assert_same

# Not `script`, which IPEX's names put back.
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="this torch has no TorchScript")


class Function(torch.nn.Module):
    def __init__(self, function, **parts):
        """`parts` are modules and weights. With any, the function takes this module first."""
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            setattr(self, name, torch.nn.Parameter(part, False) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_parts else self.function(*inputs)


def optimized(model):
    return torchweld.optimize((model if isinstance(model, torch.nn.Module) else Function(model)).eval())


@torch.no_grad()
def compare(model, *inputs, then=(), native=True, tolerance=None):
    """Checks values, dtypes and strides on the inputs, `then` on more tuples of them. Gives `explain`'s report."""
    fast = optimized(model)
    for each in (inputs, *then):
        for actual, expected in zip(tree_leaves(fast(*each)), tree_leaves(model(*each)), strict=True):
            assert_same(actual, expected, tolerance)
            assert all(size <= 1 or a == b for size, a, b in zip(actual.shape, actual.stride(), expected.stride()))
    report = torchweld.explain(fast)
    if native:
        assert {step.engine for step in report.steps} == {"native"}, report
    return report

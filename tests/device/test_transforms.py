"""Python numbers inside torch.func's transforms."""

import pytest
import torch
from torch import func

from torchweld.ipex import DEVICE

TRANSFORMS = {
    "grad": func.grad,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "each sample's grad": lambda function: func.vmap(func.grad(function)),
}


def arithmetic(x):
    return ((2 * x + 1) / 3 - (1 - x) ** 2 + 2 / x).mul_(0.5).sum()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_arithmetic_with_numbers_agrees_with_the_cpu(name):
    transformed, x = TRANSFORMS[name](arithmetic), torch.linspace(1, 2, 6).view(3, 2)
    result = transformed(x.to(DEVICE))
    assert result.device.type == DEVICE
    torch.testing.assert_close(result.cpu(), transformed(x))


def test_a_number_that_is_out_of_reach_gets_an_error_that_names_it():
    with pytest.raises(RuntimeError, match="mul combined a dpcpp tensor with a Python number"):
        func.grad(lambda x: torch.mul(x, other=2).sum())(torch.ones(2, device=DEVICE))

import pytest
import torch
from torch import nn

from torchweld import ops
from torchweld._codegen import primitives
from torchweld.testing import check_devices, check_gradients


class _WrongSlope(torch.autograd.Function):
    """Doubles its input, and claims that one element is tripled."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        slopes = torch.full_like(gradient, 2)
        slopes[1, 2] = 3
        return gradient * slopes


def test_our_operators_and_layers_pass_both_checks():
    torch.manual_seed(0)
    places = torch.tensor([[[0, 3, 4]]])
    cases = [
        (lambda v, g: ops.weight_norm(v, g, 1), (torch.randn(3, 2, 4), torch.randn(1, 2, 1))),
        (lambda x: ops.max_unpool1d(x, places.to(x.device), 2), (torch.randn(1, 1, 3),)),
        (
            nn.Sequential(nn.ConvTranspose2d(2, 3, 3, 2), nn.GELU(), nn.Conv2d(3, 2, 2)).eval(),
            (torch.randn(1, 2, 2, 2),),
        ),
    ]
    for function, inputs in cases:
        assert check_devices(function, [x.requires_grad_() for x in inputs]) is None
        assert check_gradients(function, inputs) is None


def test_a_fault_on_the_device_is_caught_at_its_worst_element():
    def faulty(x):
        return x, (x if x.is_cpu else x + torch.tensor([[0.0, 0.1], [0.5, 0.0]]))

    with pytest.raises(AssertionError, match=r"output 1 differs most at \(1, 0\): 1.5 on the dpcpp device, and 1 on"):
        check_devices(faulty, torch.ones(2, 2))


def test_a_fault_in_an_engine_is_caught(monkeypatch):
    planted = primitives.Primitive(torch.sqrt, primitives.PRIMITIVES["floor"].emit)
    monkeypatch.setitem(primitives.PRIMITIVES, "floor", planted)
    with pytest.raises(AssertionError, match=r"differs most at \(1,\): 3 on the aten engine, and 9 on the CPU"):
        check_devices(torch.floor, torch.tensor([1.0, 9.0, 4.0]))


def test_a_wrong_gradient_is_caught_at_its_worst_element():
    message = r"output 0 at \(1, 2\) by input 1 at \(1, 2\) is 3, and finite differences give 2"
    with pytest.raises(AssertionError, match=message):
        check_gradients(lambda a, b: a + _WrongSlope.apply(b), (torch.randn(2, 3), torch.randn(2, 3)))


def test_a_check_with_nothing_to_compare_is_refused():
    with pytest.raises(ValueError, match="no tensor"):
        check_devices(lambda x: None, torch.ones(2))
    with pytest.raises(ValueError, match="no input is a floating-point tensor"):
        check_gradients(torch.neg, torch.arange(3))

"""What reads a convolution decides whether it may take Winograd's way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.support.modules import Function, compare
from tests.support.tensors import values
from torchweld._kernels.winograd import Winograd

X, WEIGHT = values(1, 32, 24, 24), values(32, 32, 3, 3) / 17
HOLED = X * F.pad(torch.zeros(13, 13), (5, 6, 5, 6), value=1)
READERS = {
    "relu": (F.relu, True),
    "gelu and a pool": (lambda y: F.max_pool2d(F.gelu(y), 2), True),
    "a norm": (lambda y: F.group_norm(y, 4), True),
    "a dividend": (lambda y: y / 3, True),
    "a root": (lambda y: y.abs().sqrt(), False),
    "a logarithm past a copy": (lambda y: (torch.cat([y, -y]).abs() + 1).log(), False),
    "a divisor": (lambda y: 1 / (y.abs() + 1), False),
    "a mask": (lambda y: y > 10, False),
    "a mask in floats": (lambda y: (y > 10).float(), False),
}


@pytest.mark.parametrize("name", READERS)
def test_readers(kernels, name):
    reader, chosen = READERS[name]
    compare(Function(lambda self, x: reader(F.conv2d(x, self.w, padding=1)), w=WEIGHT), X, tolerance=1e-3)
    assert (Winograd in kernels) == chosen


def test_a_partial_convolution():
    def function(self, x):
        seen = F.conv2d((x != 0).float(), self.ones, padding=1)
        return F.conv2d(x, self.w, padding=1) * (288 / (seen + 1e-8)) * seen.clamp(0, 1)

    compare(Function(function, w=WEIGHT, ones=torch.ones_like(WEIGHT)), HOLED, tolerance=1e-3)


def test_layers_of_one_shape_are_judged_each_by_its_own_weights():
    def function(self, x):
        return [F.conv2d(x, weight, padding=1) for weight in (self.first, self.counts, self.last)]

    model = Function(function, first=WEIGHT, counts=torch.ones_like(WEIGHT), last=-WEIGHT).eval()
    fast = torchweld.optimize(model)
    for batch in (1, 2, 1):
        mask = (values(batch, 32, 24, 24) > 0).float()
        assert [torch.equal(*pair) for pair in zip(fast(mask), model(mask))] == [False, True, False]


def test_gradients_stay_zero_beyond_the_filters_reach(kernels):
    layer, seen = nn.Conv2d(32, 32, 3, padding=1, bias=False), []
    for model in (layer, torchweld.optimize(layer)):
        x = HOLED.clone().requires_grad_()
        y = model(x)
        y.backward(HOLED)
        seen.append((y == 0, x.grad == 0))
    assert kernels.count(Winograd) >= 2
    assert all(zeros.any() for zeros in seen[0])
    torch.testing.assert_close(*seen)

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.frontend.parity import net


class _FoldedState(nn.Module):
    """The zeros fold to one number, but the LSTM operator reads them as a whole dense tensor."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in ((32, 4), (32, 8), (32,), (32,)))

    def forward(self, x):
        zeros = torch.zeros(1, 2, 8)
        return torch.lstm(x, (zeros, zeros), list(self.weights), True, 1, 0.0, False, False, False)[0]


class _Resize(nn.Module):
    def forward(self, x):
        return F.interpolate(x, scale_factor=1.1), F.interpolate(x, scale_factor=2.05, mode="bilinear")


@torch.no_grad()
def test_a_constant_reaches_aten_with_eager_strides():
    model, x = _FoldedState().eval(), torch.randn(3, 2, 4)
    torch.testing.assert_close(torchweld.optimize(model)(x), model(x))


def test_a_fractional_scale_factor_picks_eager_pixels():
    fast, x = torchweld.optimize(_Resize().eval()), torch.randn(2, 3, 9, 7)
    torch.testing.assert_close(fast(x), _Resize()(x))
    assert not torchweld.explain(fast).fallbacks


@pytest.mark.parametrize("draw", ["uniform_", "normal_", "bernoulli_", "exponential_"])
@torch.no_grad()
def test_random_numbers_fill_a_slice_in_eagers_order(draw):
    def forward(self, x):
        part = x.index_select(2, torch.tensor([0, 3, 0]))[:, :, :-1]
        return getattr(part.copy_(part * 2), draw)()

    fast, x = torchweld.optimize(net(forward)), torch.randn(6, 4, 4).mT
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for seed in range(2):
            torch.manual_seed(seed)
            expected = forward(None, x)
            torch.manual_seed(seed)
            assert torch.equal(fast(x), expected)

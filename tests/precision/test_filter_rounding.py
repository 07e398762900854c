"""A convolution's int8 weights keep the sum of each channel's taps."""

import pytest
import torch
import torch.nn.functional as F

from torchweld._quant import scales


def _rounded(weight, largest=127, chain=1):
    units = scales.filter_steps(weight, None, 1, largest, chain).view(-1, 1, 1, 1)
    return scales.rounded_weight(weight, None, 1, largest, units).float(), weight / units


def _filters(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("taps", [(1, 2), (3, 3), (7, 7)])
def test_each_weight_goes_to_a_neighbour_and_the_errors_cancel(taps):
    weight = _filters(32, 16, *taps)
    weight[weight.abs() < 0.5] = 0
    whole, exact = _rounded(weight)
    assert (whole - exact).abs().max() < 1 and (whole - exact).sum((2, 3)).abs().max() < 0.501
    assert not whole[weight == 0].any()


def test_a_smooth_image_meets_less_error_than_with_nearest_rounding():
    image = F.interpolate(_filters(1, 3, 4, 4), size=96, mode="bilinear")
    whole, exact = _rounded(_filters(64, 3, 7, 7), largest=64)
    assert F.conv2d(image, whole - exact).norm() < 0.3 * F.conv2d(image, exact.round() - exact).norm()


def test_no_chain_of_products_can_overflow_when_all_its_weights_round_up():
    weight = torch.ones(200, 16, 3, 3)
    weight[:, :, 0, 0] += torch.linspace(0, 0.1, 200)[:, None]
    weight[:, 0, 0, 0] += torch.linspace(0, 1, 200)
    whole, _ = _rounded(weight, chain=4)
    assert whole.unflatten(1, (4, 2, 2)).sum((1, 3)).max() <= scales.MOST_IN_16_BITS

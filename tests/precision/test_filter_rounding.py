"""A convolution's int8 weights keep the sum of each channel's taps, and its steps follow what calibration saw."""

import pytest
import torch
import torch.nn.functional as F

import torchweld
from torchweld._quant import scales


def _rounded(weight, largest=127, chain=1):
    units = scales.filter_steps(weight, None, 1, scales.Limits(largest, chain)).view(-1, 1, 1, 1)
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
    assert whole.unflatten(1, (4, 2, 2)).sum((1, 3)).max() <= 128


def _calibrated(images):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(16, 16, 1, bias=False).eval()
    layer.weight.data[:, 0] = 0
    layer.weight.data[0, 0] = 0.25  # so that the first output alone reads the loud channel
    return layer, torchweld.optimize(layer, dtype=torch.int8, calibration=[images])


def test_many_images_give_quiet_channels_finer_steps_than_one_of_as_many_pixels():
    loud = torch.tensor([100.0] + [1.0] * 15).view(1, 16, 1, 1)
    many = _filters(64, 16, 56, 56).abs() * loud
    one, errors = many.movedim(0, 1).reshape(1, 16, 448, 448), []
    for layer, fast in map(_calibrated, (many, one)):
        errors.append((fast(many[:2]) - layer(many[:2]))[:, 1:].norm())
    assert errors[0] < 0.5 * errors[1]

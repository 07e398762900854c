"""Winograd's way must not swamp small outputs, nor carry a no-data value beyond the filter's reach."""

import math

import pytest
import torch

from tests.support.harness import constant, run
from tests.support.tensors import values
from torchweld._backends.native import convolutions
from torchweld._codegen.dots import BF16
from torchweld._codegen.isa import ISAS
from torchweld._ir import compute
from torchweld._ir.compute import SUM, ConvGeometry
from torchweld._ir.graph import Spec
from torchweld._kernels.toom_cook import Scheme
from torchweld._kernels.winograd import Method, Winograd

ALONE = Scheme(1, 1)
LAYERS = [
    ((3, 3), Method(Scheme(4, 3), Scheme(4, 3))),
    ((3, 3), Method(Scheme(2, 3), Scheme(2, 3))),
    ((3,), Method(ALONE, Scheme(6, 3))),
    ((11,), Method(ALONE, Scheme(4, 4), 3)),
]
NO_DATA = (math.nan, math.inf, -math.inf, 9.97e36, -1e20, 1e9, -99999.0)


def _geometry(taps, dilation=1, groups=1, transposed=False):
    ones = (1,) * len(taps)
    return ConvGeometry(ones, (dilation,) * len(taps), tuple(k // 2 for k in taps), ones, groups, transposed)


def _images(count, channels, taps):
    return values(count, channels, *((19, 18) if len(taps) == 2 else (131,)))


def _with_no_data(x):
    """One value in each image, each at another place in its patch."""
    for at, fill in enumerate(NO_DATA):
        x[(at, 3 * at, *[x.shape[-1] - 1 - 2 * at - at // 4] * (x.dim() - 2))] = fill
    return x


def _with_a_hole(x):
    x[(..., *[slice(5, 14)] * 2) if x.dim() == 4 else (..., slice(30, 77))] = 0
    return x


@pytest.fixture
def both_ways(kernels, monkeypatch):
    """Gives the result by a method of Winograd's, and the direct kernel's."""

    def results(method, x, weight, bias, geometry, isa):
        args = x, weight, bias, SUM, [], geometry
        expected, found = compute.conv(*args), []
        for choice in (method, None):
            kernels.clear()
            monkeypatch.setattr(convolutions, "choose_method", lambda *_, choice=choice: choice)
            found.append(run(compute.conv, *args, spec=Spec(expected.shape, expected.dtype), isa=isa).result)
            assert (Winograd in kernels) == (choice is not None)
        assert torch.equal(found[1].isfinite(), expected.isfinite())
        return found

    return results


@pytest.mark.parametrize(("taps", "method"), LAYERS, ids=str)
@pytest.mark.parametrize("mark", [constant, torch.clone], ids=["inference", "training"])
def test_no_data_stays_within_reach_and_zeros_stay_exact(isa, both_ways, taps, method, mark):
    for dilation, groups, transposed in ((1, 1, False), (2, 2, True)):
        geometry, x = _geometry(taps, dilation, groups, transposed), _images(len(NO_DATA), 21 * groups, taps)
        weight, bias = mark(values(21 * groups, 21, *taps) / 10), constant(values(21 * groups))
        result, direct = both_ways(method, _with_no_data(x.clone()), weight, bias, geometry, isa)
        torch.testing.assert_close(result, direct, rtol=1e-3, atol=1e-3, equal_nan=True)

        result, direct = both_ways(method, _with_a_hole(x), weight, None, geometry, isa)
        assert (direct == 0).any()
        assert torch.equal(result == 0, direct == 0)


@pytest.mark.parametrize(("taps", "method"), LAYERS, ids=str)
def test_ordinary_patches_are_not_done_again(isa, both_ways, taps, method):
    weight = constant(values(32, 32, *taps))
    result, direct = both_ways(method, _images(2, 32, taps).relu(), weight, None, _geometry(taps), isa)
    assert (result == direct).all(1).float().mean() < 0.02


def test_one_trained_filter_that_alone_reads_a_hole_keeps_its_zeros(isa, both_ways):
    (taps, method), weight = LAYERS[0], values(32, 32, 3, 3)
    x = _images(1, 32, taps)
    weight[20, 1:] = 0
    _with_a_hole(x[:, :1])
    result, direct = both_ways(method, x, weight, None, _geometry(taps), isa)
    assert (direct == 0).any()
    assert torch.equal(result == 0, direct == 0)


@pytest.mark.parametrize(
    ("taps", "method"),
    [((3, 3), Method(Scheme(2, 3), Scheme(2, 3), dot=BF16)), ((11,), Method(ALONE, Scheme(3, 3), 4, BF16)), LAYERS[0]],
    ids=["2-D", "1-D", "widened"],
)
def test_bf16(both_ways, taps, method):
    x, weight = _images(len(NO_DATA), 22, taps).bfloat16(), constant((values(32, 22, *taps) / 10).bfloat16())
    rest = weight, None, _geometry(taps), ISAS["avx512_bf16"]
    result, direct = both_ways(method, _with_no_data(x.clone()), *rest)
    is_reached = ~(direct.abs().amax(1, keepdim=True) < 100).expand_as(direct)
    torch.testing.assert_close(result[~is_reached], direct[~is_reached], rtol=0.03, atol=0.1)
    assert torch.equal(result.isfinite(), direct.isfinite())

    result, direct = both_ways(method, _with_a_hole(x), *rest)
    assert (direct == 0).any()
    assert not result[direct == 0].any()


def _changed(index, value):
    weight = values(32, 32, 3, 3)
    weight[index] = value
    return weight


FILTERS = {
    "learnt": (values(32, 32, 3, 3), True),
    "a dead filter": (_changed(4, 0), True),
    "a dead channel": (_changed((slice(None), 4), 0), True),
    "positive": (values(32, 32, 3, 3).abs(), False),
    "one box": (_changed(20, 1 / 9), False),
    "whole numbers": ((values(32, 32, 3, 3) * 8).round(), False),
    "causal": (_changed((..., 2, slice(None)), 0), False),
    "some skip a channel": (_changed((slice(8), 4), 0), False),
    "infinite": (_changed((3, 3, 0, 0), math.inf), False),
}


@pytest.mark.parametrize("name", FILTERS)
def test_handmade_filters_keep_the_direct_kernel(kernels, name):
    (weight, chosen), x = FILTERS[name], values(1, 32, 24, 24)
    args = x, constant(weight), None, SUM, [], _geometry((3, 3))
    run(compute.conv, *args, spec=Spec(x.shape, x.dtype), isa=ISAS["avx2"])
    assert (Winograd in kernels) == chosen

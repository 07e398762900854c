"""Chains of layers that run a band of lines at a time give the very bits that they give one after another."""

from unittest import mock

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from torch import nn

import torchweld
from tests.support.bands import chains
from tests.support.harness import assert_same, assert_same_bits, thread_count
from tests.support.modules import Function
from tests.support.tensors import values, with_specials
from torchweld._plan.template import Template
from torchweld._runtime.threads import NANOSECONDS


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def _in_bands(model, x, lines, threads=2, **options):
    """Checks the result against that of separate steps, and gives the chains' lengths."""
    with chains(0) as none:
        expected = torchweld.optimize(model.eval(), **options)(x)
    with chains(lines) as found, thread_count(threads):
        fast = torchweld.optimize(model, **options)
        for _ in range(2):
            assert_same_bits(fast(x), expected)
    assert not none and not torchweld.explain(fast).fallbacks
    if not options:
        assert_same(expected, model(x))
    return set(found)


def _depthwise(channels, stride=1, taps=3):
    return nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=channels)


def _inverted(channels=16, stride=1, taps=3):
    wide = 3 * channels
    layers = nn.Conv2d(channels, wide, 1), nn.ReLU6(), _depthwise(wide, stride, taps), nn.ReLU6()
    return nn.Sequential(*layers, nn.Conv2d(wide, channels, 1))


@st.composite
def layers(draw):
    kind = draw(st.sampled_from(["dense", "depthwise", "max", "mean"]))
    taps, stride, dilation = (draw(st.integers(1, most)) for most in (4, 3, 2))
    if kind == "max":
        return nn.MaxPool2d(
            (taps, 2), (stride, 1), (draw(st.integers(0, taps // 2)), 1), (dilation, 1), ceil_mode=draw(st.booleans())
        )
    if kind == "mean":
        return nn.AvgPool2d((taps, 2), (stride, 1), (draw(st.integers(0, taps // 2)), 0), draw(st.booleans()))
    padding = draw(st.integers(0, 5))  # so some lines read nothing else
    return nn.Conv2d(18, 18, (taps, 3), (stride, 1), (padding, 1), (dilation, 1), 18 if kind == "depthwise" else 1)


@given(
    chain=st.lists(layers(), min_size=2, max_size=4),
    size=st.tuples(st.integers(1, 3), st.integers(5, 40)),
    lines=st.integers(1, 6),
    threads=st.sampled_from([1, 2, 5]),
)
def test_any_windows(isa, chain, size, lines, threads):
    model, x = nn.Sequential(*chain), values(size[0], 18, size[1], 9)
    try:
        model(x)
    except RuntimeError:
        reject()  # a window is larger than its image
    with mock.patch("torchweld._api.isa_or_warn", lambda: isa):
        assert _in_bands(model, x, lines, threads) == {len(chain)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(("stride", "taps"), [(1, 3), (2, 3), (1, 5)])
def test_lower_precision(dtype, stride, taps):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), _inverted(16, stride, taps)),
        torch.rand(2, 3, 45, 30),
    )
    options = {"calibration": [x]} if dtype == torch.int8 else {}
    with mock.patch("torchweld._settings.has_amx", lambda isa: False):
        assert max(_in_bands(model, x, 3, dtype=dtype, **options)) >= 3


def test_nan_and_infinity_reach_only_their_windows():
    assert _in_bands(_inverted(), with_specials(values(2, 16, 23, 12)), 3) == {3}


def test_two_branches_meet_in_an_epilogue():
    model = Function(
        lambda own, x: own.main(x) + own.shortcut(x), main=_inverted(16, 2), shortcut=nn.Conv2d(16, 16, 1, 2)
    )
    assert _in_bands(model, values(2, 16, 23, 12), 2) == {4}


def test_a_result_that_is_read_again_ends_a_chain():
    def residuals(own, x):
        x = x + own.first(x)
        return x + own.second(x)

    assert _in_bands(Function(residuals, first=_inverted(), second=_inverted()), values(1, 16, 23, 12), 2) == {3}


@pytest.mark.parametrize(
    "between",
    [
        lambda y, second: second(y) + y,
        lambda y, second: second(y.transpose(2, 3)),
        lambda y, second: second(y[:, :, 1:]),
        lambda y, second: torch.stack([second(y), y]),
        lambda y, second: second(y) * y.mean(),
    ],
)
def test_a_result_that_is_needed_whole_is_made_whole(between):
    model = Function(
        lambda own, x: between(own.first(x), own.second), first=nn.Conv2d(16, 16, 1), second=_depthwise(16)
    )
    assert _in_bands(model, values(2, 16, 12, 12), 2) == set()


def test_a_result_that_is_returned_is_made_whole():
    model = Function(
        lambda own, x: (y := own.first(x), own.second(y)), first=nn.Conv2d(16, 16, 1), second=_depthwise(16)
    )
    x = values(2, 16, 12, 12).contiguous(memory_format=torch.channels_last)
    with chains(2) as found:
        for actual, expected in zip(torchweld.optimize(model.eval())(x), model(x), strict=True):
            assert_same(actual, expected)
    assert found == []


def test_one_template_serves_other_batches():
    model, made = _inverted().eval(), []
    build = Template.__init__
    with chains(4) as found, mock.patch.object(Template, "__init__", lambda *args: made.append(1) or build(*args)):
        fast = torchweld.optimize(model)
        for batch in range(2, 10):
            assert_same(fast(x := values(batch, 16, 41, 30)), model(x))
    assert set(found) == {3} and 0 < len(made) < 4


def test_new_weights_reach_a_chain():
    model, x = _inverted().eval(), values(1, 16, 20, 12)
    with chains(3) as found:
        fast = torchweld.optimize(model)
        fast(x)
        for layer in model[::2]:
            layer.weight.mul_(1.5)
            assert_same(fast(x), model(x))
    assert set(found) == {3}


@pytest.mark.parametrize(
    ("size", "threads", "expected"),
    [((1, 56, 56), 2, [3]), ((1, 14, 14), 2, []), ((1, 56, 56), 32, []), ((32, 56, 56), 32, [3])],
)
def test_only_large_images_that_share_out_well_take_bands(size, threads, expected):
    with chains() as found, thread_count(threads):
        torchweld.optimize(_inverted(32).eval())(torch.rand(size[0], 32, *size[1:]))
    assert found[-1:] == expected


def test_each_layer_of_a_chain_has_its_own_time():
    with chains(4) as found:
        fast = torchweld.optimize(_inverted().eval())
        fast(values(2, 16, 40, 40))
    seconds = [step.seconds for step in torchweld.explain(fast).steps if "convolution" in step.operators]
    assert set(found) == {3} and len(seconds) == 3 and min(seconds) > 0


def test_no_time_is_negative_while_a_call_is_in_flight():
    with chains(4) as found:
        fast = torchweld.optimize(_inverted().eval())
        fast(values(2, 16, 40, 40))
    (plan,) = (plan for plan in fast.forward.compiled()[0].executables()[0].plans.values() if plan.program.runs)
    first = plan.program.tasks().index(0)
    plan.program._table[first, NANOSECONDS] += 10**12  # as after some tasks of a long call
    assert set(found) == {3}
    assert plan.program.seconds()[first + 2] == 0 and min(step.share for step in torchweld.explain(fast).steps) >= 0

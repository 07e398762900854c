import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.harness import check, constant
from tests.support.tensors import around, broadcasting_to, tensors, values, with_specials
from torchweld._codegen.formula import apply, operand
from torchweld._ir import compute
from torchweld._ir.compute import SUM, ConvGeometry
from torchweld._kernels import contraction
from torchweld._kernels.copy import Interleave
from torchweld._kernels.shallow import is_shallow

GATED = apply("at_least", SUM, 0) * operand(1, torch.float32)
more_examples = settings(max_examples=2 * settings().max_examples)


@st.composite
def windows(draw, transposed):
    """The input's sizes, the taps, and the stride, dilation and paddings along each axis."""
    axes, rank = [], draw(st.integers(1, 3))
    for _ in range(rank):
        taps, stride, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
        before, after = draw(st.integers(0, 3)), draw(st.integers(-2 if transposed else 0, 3))
        reach = (taps - 1) * dilation + 1
        least = -(-(before + max(after, 0) + 1 - reach) // stride) + 1 if transposed else reach - before - after
        size = max(least, 1) + draw(st.integers(0, 20 // rank))
        axes.append((size, taps, stride, dilation, before, after))
    return tuple(zip(*axes))


def _convolve(data, isa, groups, depth, columns, transposed, mark=constant, epilogue=SUM):
    space, taps, *window = data.draw(windows(transposed))
    geometry = ConvGeometry(*window, groups, transposed)
    x = data.draw(tensors(data.draw(st.integers(1, 2)), groups * depth, *space))
    weight, bias = mark(data.draw(tensors(groups * columns, depth, *taps))), mark(values(groups * columns))
    shape = compute.conv(x, weight, bias, SUM, [], geometry).shape
    assume(all(shape))
    operands = [] if epilogue is SUM else [data.draw(broadcasting_to(*shape))]
    check(compute.conv, x, weight, bias, epilogue, operands, geometry, isa=isa)


@more_examples
@given(data=st.data(), groups=st.integers(1, 3), depth=around(2, 16), columns=around(1, 16, 32, 64), back=st.booleans())
def test_convolution(isa, data, groups, depth, columns, back):
    _convolve(data, isa, groups, depth, columns, transposed=back)


@more_examples
@given(data=st.data(), channels=around(3, 8, 16, 32), back=st.booleans())
def test_depthwise(isa, data, channels, back):
    _convolve(data, isa, channels, 1, 1, transposed=back)


@given(data=st.data(), groups=st.integers(1, 3), depth=around(2, 16), columns=around(1, 16), back=st.booleans())
def test_run_time_weights(isa, data, groups, depth, columns, back):
    _convolve(data, isa, groups, depth, columns, transposed=back, mark=lambda tensor: tensor)


@given(data=st.data(), channels=st.sampled_from([(1, 3, 15), (2, 17, 15), (19, 1, 1)]), back=st.booleans())
def test_epilogue_operands_in_any_layout(isa, data, channels, back):
    _convolve(data, isa, *channels, transposed=back, epilogue=GATED)


@pytest.mark.parametrize(("groups", "depth", "columns", "taps"), [(1, 3, 32, 3), (1, 17, 70, 1), (2, 32, 5, 1)])
@pytest.mark.parametrize("size", [(12, 11), (29, 31)])
def test_short_sums_over_many_pixels_stay_in_registers(isa, groups, depth, columns, taps, size, monkeypatch):
    chosen, geometry = [], ConvGeometry((1, 1), (1, 1), (taps // 2,) * 2, (taps // 2,) * 2, groups, False)
    monkeypatch.setattr(contraction, "is_shallow", lambda *args: chosen.append(is_shallow(*args)) or chosen[-1])
    x, weight = with_specials(values(2, groups * depth, *size)), constant(values(groups * columns, depth, taps, taps))
    bias, other = constant(values(groups * columns)), values(2, groups * columns, *size)
    check(compute.conv, x, weight, bias, GATED, [other], geometry, isa=isa, threads=(1, 2, 7))
    assert chosen == [True] * 3


def _padded_by_one(groups=1):
    return ConvGeometry((1, 1), (1, 1), (1, 1), (1, 1), groups, False)


@pytest.mark.parametrize(
    ("groups", "depth", "columns", "size"),
    [(1, 700, 70, 9), (1, 4500, 64, 3), (2, 600, 130, 5), (1, 3, 64, 75), (1, 16, 16, 75), (40, 1, 1, 75)],
)
def test_sizes_that_are_cut_into_blocks_and_tasks(isa, groups, depth, columns, size):
    x, weight = values(2, groups * depth, size, size), constant(values(groups * columns, depth, 3, 3))
    bias = constant(values(groups * columns))
    check(compute.conv, x, weight, bias, SUM, [], _padded_by_one(groups), isa=isa, threads=(1, 2, 7))


@pytest.mark.parametrize(("groups", "depth"), [(1, 3), (1, 17), (16, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_and_infinity_reach_only_their_windows(isa, groups, depth, dtype):
    x = with_specials(values(1, groups * depth, 11, 10, dtype=dtype))
    weight, bias = constant(values(16, depth, 3, 3, dtype=dtype)), constant(values(16, dtype=dtype))
    result = check(compute.conv, x, weight, bias, SUM.to(dtype), [], _padded_by_one(groups), isa=isa).result
    assert result.isnan().any() and result.isfinite().any()


@pytest.mark.parametrize("planes", [2, 3, 4])
@pytest.mark.parametrize("width", [7, 16, 37])
def test_an_image_of_a_few_planes_is_interleaved(isa, planes, width, monkeypatch):
    interleaved = []
    monkeypatch.setattr("torchweld._kernels.copy.Interleave", lambda n, to: interleaved.append(n) or Interleave(n, to))
    x, weight = torch.randn(2, planes, 5, width), constant(torch.randn(8, planes, 3, 3))
    check(compute.conv, x, weight, None, SUM, [], ConvGeometry((1, 1), (1, 1), (1, 1), (1, 1), 1, False), isa=isa)
    assert set(interleaved) == {planes}

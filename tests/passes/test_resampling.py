"""Torch's own decompositions of upsampling differ from its kernels, so these lower the operators themselves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx import Graph

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, net
from tests.support.harness import assert_same
from tests.support.tensors import values, with_specials
from torchweld._backends.constants import Constants
from torchweld._ir.graph import Level, Spec, add_node
from torchweld._ir.sizes import SizeValues
from torchweld._passes import pipeline
from torchweld._plan.plan import Plan
from torchweld._settings import Settings

aten = torch.ops.aten
SCALES = st.sampled_from([None, None, 0.3, 1.05, 1.7, 2.0, 2.05, 3.3])


def _check(isa, operator, x, *settings):
    expected, captured = operator(x, *settings), Graph()
    source = captured.placeholder("x")
    source.meta.update(spec=Spec(tuple(x.shape), x.dtype, x.stride()), position=0, level=Level.RUNTIME, operators=())
    spec = Spec(tuple(expected.shape), x.dtype, expected.stride())
    captured.output([(add_node(captured, operator, (source, *settings), spec, {}), spec.strides)])
    plan = Plan(pipeline.fuse(captured, Settings(isa)), {0: x}, Settings(isa), Constants({}), SizeValues({}))
    assert {place.engine for place in plan.placements} == {"native"}
    assert_same(plan.run([x])[0], expected)


@st.composite
def images(draw, rank):
    """An image, the size to give it, and the scales that the size came from."""
    space = [draw(st.integers(4, 40 // rank)) for _ in range(rank)]
    scales = [draw(SCALES) for _ in space]
    size = [int(old * scale) if scale else draw(st.integers(1, 150 // rank)) for old, scale in zip(space, scales)]
    x = values(2, draw(st.sampled_from([1, 3, 17])), *space)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw(st.booleans()) else x, size, scales


@given(data=st.data(), rank=st.integers(1, 3), name=st.sampled_from(["upsample_nearest", "_upsample_nearest_exact"]))
def test_nearest(isa, data, rank, name):
    x, size, scales = data.draw(images(rank))
    _check(isa, getattr(aten, f"{name}{rank}d").default, x, size, *scales)


@given(
    data=st.data(), name=st.sampled_from(["linear1d", "bilinear2d", "trilinear3d", "bicubic2d"]), align=st.booleans()
)
def test_interpolation(isa, data, name, align):
    x, size, scales = data.draw(images(int(name[-2])))
    _check(isa, getattr(aten, f"upsample_{name}").default, x, size, align, *scales)


@pytest.mark.parametrize(("size", "outputs"), [(4, 82), (2, 141), (6, 141)])
def test_places_that_fall_on_an_edge(isa, size, outputs):
    _check(isa, aten._upsample_nearest_exact1d.default, values(1, 2, size), [outputs])


def test_infinity_stays_infinity(isa):
    _check(isa, aten.upsample_bilinear2d.default, with_specials(values(1, 2, 7, 10)), [14, 20], False)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", [0, 1], ids=["zeros", "border"])
def test_grid_sample(padding, align_corners):
    torch.manual_seed(0)
    model = net(lambda self, x, grid: aten.grid_sampler_2d(x, grid, 0, padding, align_corners))
    fast = torchweld.optimize(model)
    for shape in ((2, 19, 5, 7), (3, 2, 1, 4)):
        x, grid = torch.randn(shape), torch.randn(shape[0], 6, 11, 2)
        x[0, 0, 0, 0], grid[1, 0, :6, 0] = torch.nan, torch.tensor([torch.nan, torch.inf, -3e38, 1e9, -1, 1])
        torch.testing.assert_close(fast(x, grid), model(x, grid), equal_nan=True)
    assert_only_kernels_ran(fast)

import math

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

from tests.support.harness import check
from tests.support.tensors import around, tensors, values, with_specials
from torchweld._ir import compute
from torchweld._ir.compute import PoolGeometry

KINDS = ("mean", "max", "argmax")


def _pool(isa, x, kind, geometry, **options):
    size = compute.pool(x, kind, geometry.taps, geometry).shape[2:]
    return check(compute.pool, x, kind, tuple(size), geometry, isa=isa, **options)


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data(), channels=around(1, 8, 64), rank=st.integers(2, 3), flags=st.tuples(st.booleans(), st.booleans()))
def test_fixed_windows(isa, kind, data, channels, rank, flags):
    def each_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    taps, stride, dilation = each_axis(1, 4), each_axis(1, 3), each_axis(1, 1 if kind == "mean" else 2)
    padding = tuple(data.draw(st.integers(0, count // 2)) for count in taps)
    geometry = PoolGeometry(taps, stride, padding, dilation, *flags, data.draw(st.sampled_from([None, None, 5])))
    x = data.draw(tensors(2, channels, *each_axis(3, 9)))
    try:
        compute.pool(x, kind, taps, geometry)
    except RuntimeError:
        reject()  # the window is larger than the image
    _pool(isa, x, kind, geometry)


@pytest.mark.parametrize("kind", KINDS)
@given(
    data=st.data(),
    channels=around(1, 16),
    sizes=st.lists(st.tuples(around(2, 8), around(2, 5)), min_size=2, max_size=3),
)
def test_adaptive(isa, kind, data, channels, sizes):
    space, size = zip(*sizes)
    check(compute.pool, data.draw(tensors(2, channels, *space)), kind, size, None, isa=isa)


@pytest.mark.parametrize("channels", [5, 64, 150])
def test_the_largest_byte(isa, channels):
    x = torch.randint(256, (2, channels, 7, 9), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    _pool(isa, x, "max", PoolGeometry((3, 3), (2, 2), (1, 1), (1, 1), False, False, None))


@pytest.mark.parametrize("kind", KINDS)
def test_nan_infinity_and_ties(isa, kind):
    x = with_specials(values(2, 17, 9, 9).round())
    x[0, 0], x[0, 1, :2] = -math.inf, math.nan
    _pool(isa, x, kind, PoolGeometry((3, 3), (2, 2), (1, 1), (1, 1), True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_largest_of_any_two_halves(isa, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    edges = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan], dtype=dtype)
    others = torch.cat([edges, torch.tensor([-1], dtype=torch.int16).view(dtype)])  # and a NaN with a sign
    pairs = torch.stack(torch.broadcast_tensors(every, others[:, None]), -1)
    x = torch.stack([pairs, pairs.flip(-1)], 2)
    result = _pool(isa, x, "max", PoolGeometry((1, 2), (1, 1), (0, 0), (1, 1), False), tolerance=0).result
    expected = torch.nn.functional.max_pool2d(x, (1, 2))
    assert torch.equal(result.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_work_is_cut_into_tasks(isa, dtype):
    x = values(3, 40, 61, 30, dtype=dtype)
    _pool(isa, x, "mean", PoolGeometry((3, 3), (2, 2), (1, 1), (1, 1), False), threads=(1, 2, 9))

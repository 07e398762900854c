import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.harness import check
from tests.support.tensors import around, tensors, values
from torchweld._ir import movement

SHAPES = st.lists(around(2, 16), min_size=1, max_size=3)


@given(data=st.data(), shape=SHAPES, sizes=st.lists(around(1, 8, 16), min_size=2, max_size=4))
def test_concat(isa, data, shape, sizes):
    axis = data.draw(st.integers(0, len(shape)))
    pieces = [data.draw(tensors(*shape[:axis], size, *shape[axis:])) for size in sizes]
    check(movement.concat, pieces, axis, isa=isa, tolerance=0)


@given(data=st.data(), shape=SHAPES, value=st.sampled_from([0.0, -math.inf]))
def test_pad_and_crop(isa, data, shape, value):
    before, after = (data.draw(st.tuples(*[st.integers(-min(size, 2), 17) for size in shape])) for _ in range(2))
    assume(all(size + min(a, 0) + min(b, 0) >= 0 and size + a + b > 0 for size, a, b in zip(shape, before, after)))
    check(movement.pad, data.draw(tensors(*shape)), before, after, value, isa=isa, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.float16])
def test_strided_writes_in_other_dtypes(isa, dtype):
    check(movement.pad, values(19, 2, dtype=dtype), (1, 1), (0, 2), 1, isa=isa, tolerance=0)
    check(movement.overwrite, values(19, 4, dtype=dtype), (4, 1), values(19, dtype=dtype), (4,), 3, isa=isa)

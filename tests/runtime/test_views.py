import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tensors import tensors
from torchweld._runtime.views import ShapeMismatch, View


@settings(max_examples=200)
@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_reshape_is_a_view_exactly_when_it_is_in_torch(data, shape):
    tensor, wanted = data.draw(tensors(*shape)), []
    left = tensor.numel()
    for _ in range(data.draw(st.integers(0, 3))):
        wanted.append(data.draw(st.sampled_from([size for size in range(1, left + 1) if left % size == 0])))
        left //= wanted[-1]
    view, expected = View.of_constant(tensor).reshape([*wanted, left]), tensor.reshape(*wanted, left)
    assert (view is not None) == (expected.data_ptr() == tensor.data_ptr())
    assert view is None or torch.equal(tensor.as_strided(view.shape, view.strides), expected)


def test_a_view_does_not_broadcast_to_other_sizes():
    with pytest.raises(ShapeMismatch):
        View.new(torch.float32, (2, 3)).expand((4, 3))

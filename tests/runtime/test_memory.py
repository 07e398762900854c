import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchweld._runtime.memory import CACHE_LINE, WeightPages, plan_arena
from torchweld._runtime.views import Buffer


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(0, 5)), max_size=20))
def test_buffers_that_live_together_never_overlap(requests):
    lifetimes = {Buffer(nbytes): (first, first + steps) for nbytes, first, steps in requests}
    offsets, total = plan_arena(lifetimes)
    assert all(offsets[buffer] % CACHE_LINE == 0 and offsets[buffer] + buffer.nbytes < total for buffer in lifetimes)
    for a, b in itertools.combinations(sorted(lifetimes, key=offsets.get), 2):
        if lifetimes[a][0] <= lifetimes[b][1] and lifetimes[b][0] <= lifetimes[a][1]:
            assert offsets[a] + a.nbytes < offsets[b]


def test_a_chain_of_steps_takes_turns_in_two_places():
    offsets, _ = plan_arena({Buffer(1000): (step, step + 1) for step in range(50)})
    assert len(set(offsets.values())) == 2


def test_weights_are_zeroed_aligned_and_apart():
    pages = WeightPages()
    for size in (3, 100, 9 << 20, 5):
        weight = pages.zeros((size,), torch.float32)
        assert weight.data_ptr() % CACHE_LINE == 0 and not weight.any()
        weight.fill_(1)

import itertools
import weakref

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchweld._runtime.memory import CACHE_LINE, plan_arena
from torchweld._runtime.views import Buffer
from torchweld._runtime.weight_pages import WeightPages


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


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3000)), max_size=40))
def test_a_new_weight_takes_only_the_room_of_dropped_ones(requests):
    pages, kept = WeightPages(), {}
    for name, size in requests:
        kept[name] = weight = pages.zeros((size,), torch.int16)[: size // 2]  # a view keeps the whole
        assert not weight.any()
        weight.fill_(name + 1)
        assert all((each == other + 1).all() for other, each in kept.items())


def test_updates_take_no_more_room_and_the_last_weight_frees_the_chunk():
    pages = WeightPages()
    weights = [pages.zeros((1000,), torch.float32) for _ in range(4)]
    for update in range(100):
        weights[update % 4] = pages.zeros((1000,), torch.float32)
    (chunk,) = pages._chunks
    assert chunk().used == 5 * 4032
    memory = weakref.ref(chunk().bytes)
    weights.clear()
    assert memory() is None

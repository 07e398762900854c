import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import check
from tests.support.tensors import around, broadcasting_to, tensors, values
from torchweld._codegen.isa import ISAS
from torchweld._ir import compute
from torchweld._kernels.attention_decoding import AttendToBlocks

QUERIES, KEYS, FEATURES = around(1, 6, 10, 30, 60), around(1, 8, 16, 32, 64), around(1, 16, 32, 64)


def _inputs(queries=35, keys=37, dtype=torch.float32):
    return [values(2, 2, size, 16, dtype=dtype, seed=seed) for seed, size in enumerate((queries, keys, keys))]


@given(st.data(), QUERIES, KEYS, FEATURES, FEATURES, st.sampled_from([(1, 1), (3, 3), (4, 2), (3, 1)]), st.booleans())
def test_attention(isa, data, queries, keys, features, value_features, heads, causal):
    query, key = data.draw(tensors(2, heads[0], queries, features)), data.draw(tensors(2, heads[1], keys, features))
    value, scale = data.draw(tensors(2, heads[1], keys, value_features)), data.draw(st.sampled_from([None, 0.3, -0.2]))
    expected = compute.attention(query.double(), key.double(), value.double(), None, scale, False)
    if causal:
        hidden = torch.full((queries, keys), -math.inf, dtype=torch.float64).triu(1)
        expected = compute.attention(query.double(), key.double(), value.double(), hidden, scale, False)
    check(compute.attention, query, key, value, None, scale, causal, isa=isa, expected=expected.float())


@given(data=st.data(), queries=QUERIES, keys=KEYS, hidden=st.sampled_from([-math.inf, -3e38, -1e4]))
def test_masks_in_any_layout(isa, data, queries, keys, hidden):
    mask = data.draw(broadcasting_to(2, 2, queries, keys))
    mask[..., 1:].masked_fill_(mask[..., 1:] < 0, hidden)
    check(compute.attention, *_inputs(queries, keys), mask, None, False, isa=isa)


def test_a_fully_masked_row_is_zero(isa):
    mask = torch.zeros(35, 37)
    mask[3] = -math.inf
    result = check(compute.attention, *_inputs(), mask, None, False, isa=isa).result
    assert not result[:, :, 3].any()


@pytest.mark.parametrize("position", range(4), ids=["query", "key", "value", "mask"])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_nan_and_infinity_are_never_hidden(isa, position, special):
    inputs = [*_inputs(), torch.zeros(2, 2, 35, 37)]
    inputs[position][1, 0, 33, 5] = special
    query, key, value, mask = inputs
    expected = (query @ key.mT / 4 + mask).softmax(-1) @ value
    assert not expected.isfinite().all()
    check(compute.attention, *inputs, None, False, isa=isa, expected=expected)


def test_large_scores_do_not_overflow(isa):
    check(compute.attention, *_inputs(), None, 20.0, False, isa=isa, tolerance=1e-3)


def test_one_long_head_is_shared_among_threads(isa):
    query, key, value = (values(1, 1, 301, 16, seed=seed) for seed in range(3))
    check(compute.attention, query, key, value, None, None, True, isa=isa, threads=(1, 2, 9))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs(isa, dtype):
    check(compute.attention, *_inputs(dtype=dtype), values(35, 37, dtype=dtype), None, False, isa=isa)


@given(
    st.data(), QUERIES, KEYS, FEATURES, FEATURES, st.sampled_from([0.1, -0.2]), st.sampled_from(["", "causal", "mask"])
)
def test_the_bf16_dot(data, queries, keys, features, value_features, scale, hiding):
    shapes = (2, 4, queries, features), (2, 2, keys, features), (2, 2, keys, value_features)
    inputs = [values(*shape, dtype=torch.bfloat16, seed=seed) for seed, shape in enumerate(shapes)]
    mask = data.draw(broadcasting_to(2, 4, queries, keys)) if hiding == "mask" else None
    added = torch.full((queries, keys), -math.inf).triu(1) if hiding == "causal" else mask
    expected = compute.attention(*(each.float() for each in inputs), added, scale, False).bfloat16()
    args = *inputs, mask, scale, hiding == "causal"
    outcome = check(compute.attention, *args, isa=ISAS["avx512_bf16"], expected=expected, tolerance=2e-2)
    assert outcome.plan.placements[0].precision == ("bf16 widened" if features % 2 else "bf16")


@pytest.mark.parametrize("position", range(3), ids=["query", "key", "value"])
def test_the_bf16_dot_keeps_nan_where_it_belongs(position):
    inputs = _inputs(dtype=torch.bfloat16)
    inputs[position][1, 0, 33, 5] = math.nan
    query, key, value = (each.float() for each in inputs)
    expected = ((query @ key.mT / 4).softmax(-1) @ value).bfloat16()
    check(compute.attention, *inputs, None, None, False, isa=ISAS["avx512_bf16"], expected=expected, tolerance=2e-2)


@given(
    data=st.data(),
    keys=around(1, 16, 128, 300),
    features=st.sampled_from([(3, 5), (16, 16), (72, 40)]),
    heads=st.sampled_from([(2, 2), (6, 2), (8, 1)]),
)
def test_one_query_reads_its_keys_where_they_lie(isa, data, keys, features, heads):
    query, key = data.draw(tensors(2, heads[0], 1, features[0])), data.draw(tensors(2, heads[1], keys, features[0]))
    value, mask = data.draw(tensors(2, heads[1], keys, features[1])), data.draw(broadcasting_to(2, heads[0], 1, keys))
    outcome = check(compute.attention, query, key, value, mask, None, False, isa=isa)
    (placed,) = [each for each in outcome.plan.placements if each.operators == ("attention",)]
    assert placed.steps.stop - placed.steps.start >= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_query_with_masked_blocks_and_nan(isa, dtype, kernels):
    query, key, value = (values(4, 2, size, 16, dtype=dtype, seed=seed) for seed, size in enumerate((1, 400, 400)))
    mask = torch.zeros(4, 1, 1, 400, dtype=dtype)
    mask[0], mask[1, ..., :300], mask[2, ..., 100:] = -math.inf, -math.inf, torch.finfo(dtype).min
    key[3, 1, 200, 0] = math.nan
    expected = compute.attention(query.double(), key.double(), value.double(), mask.double(), None, False)
    check(compute.attention, query, key, value, mask, None, False, isa=isa, expected=expected.to(dtype))
    assert AttendToBlocks in kernels

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import check
from tests.support.tensors import around, broadcasting_to, tensors, values
from torchweld._ir import gradients

QUERIES, KEYS, FEATURES = around(1, 6, 48, 96), around(2, 16, 64, 128, 256), around(1, 16, 32, 64)


def _check(isa, inputs, mask=None, scale=None, causal=False, **options):
    """Against eager in float64."""
    added = None if mask is None else mask.double()
    if causal:
        hidden = torch.full((inputs[1].shape[2], inputs[2].shape[2]), -math.inf, dtype=torch.float64).triu(1)
        added = hidden if mask is None else added + hidden
    expected = gradients.attention_backward(*(each.double() for each in inputs), added, scale, False)
    args = *inputs, mask, scale, causal
    return check(gradients.attention_backward, *args, isa=isa, expected=expected.to(inputs[0].dtype), **options).result


def _inputs(queries=53, keys=137, dtype=torch.float32):
    sizes = queries, queries, keys, keys
    return [values(2, 2, size, 16, dtype=dtype, seed=seed) for seed, size in enumerate(sizes)]


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), QUERIES, KEYS, FEATURES, st.sampled_from([(1, 1), (4, 4), (8, 4), (3, 1)]), st.booleans())
def test_gradients(isa, data, queries, keys, features, heads, causal):
    shapes = 2 * [(2, heads[0], queries, features)] + 2 * [(2, heads[1], keys, features)]
    inputs, scale = [data.draw(tensors(*shape)) for shape in shapes], data.draw(st.sampled_from([None, 0.3, -0.2]))
    _check(isa, inputs, None, scale, causal, tolerance=1e-4)


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), QUERIES, KEYS, st.sampled_from([-math.inf, -3e38, -1e4]), st.booleans())
def test_masks_in_any_layout(isa, data, queries, keys, hidden, causal):
    mask = data.draw(broadcasting_to(2, 2, queries, keys))
    mask[..., 1:].masked_fill_(mask[..., 1:] < 0, hidden)
    _check(isa, _inputs(queries, keys), mask, causal=causal, tolerance=1e-4)


def test_a_fully_masked_row_has_no_gradient(isa):
    mask = torch.zeros(53, 137)
    mask[3] = -math.inf
    of_query = _check(isa, _inputs(), mask)[: 2 * 53 * 32].view(2, 53, 32)
    assert not of_query[:, 3].any()


@pytest.mark.parametrize("position", range(5), ids=["gradient", "query", "key", "value", "mask"])
def test_nan_is_never_hidden(isa, position):
    *inputs, mask = everything = [*_inputs(), torch.zeros(2, 2, 53, 137)]
    everything[position][1, 0, 33, 5] = math.nan
    assert _check(isa, inputs, mask).isnan().any()


def test_large_scores_do_not_overflow(isa):
    _check(isa, _inputs(), scale=20.0, tolerance=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs(isa, dtype):
    _check(isa, _inputs(dtype=dtype), values(53, 137, dtype=dtype))

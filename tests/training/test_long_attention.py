"""A training step through long attention gives eager's gradients, and never makes the matrix of scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.frontend.parity import net
from tests.training.test_steps import assert_trains_alike


def _model(attend):
    def forward(self, x):
        heads = self.first(x).unflatten(2, (8, 8)).transpose(1, 2)
        return attend(*heads.split([4, 2, 2], 1), x)

    torch.manual_seed(0)
    return net(forward, first=nn.Linear(6, 64)).train()


def _causal(query, key, value, _):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def _masked_across(query, key, value, x):
    """Fewer keys than queries, and some queries see none."""
    mask = (x[:, None, :, :1] > -1) & (x[:, None, None, 7:, 1] > 0)
    return F.scaled_dot_product_attention(query, key[:, :, 7:], value[:, :, 7:], mask, scale=0.7, enable_gqa=True)


def _largest_result(fast):
    return max(math.prod(step.shape) for step in torchweld.explain(fast).steps)


@pytest.mark.parametrize("attend", [_causal, _masked_across])
def test_lengths_on_both_sides_of_the_choice(attend):
    batches = [torch.randn(*shape, 6) for shape in ((2, 150), (2, 20), (2, 301))]
    fast = assert_trains_alike(_model(attend), batches)
    assert _largest_result(fast) <= 2 * 301 * 301  # the mask, which has no heads


def test_no_tensor_has_a_size_for_each_pair_of_positions():
    fast = assert_trains_alike(_model(_causal), [torch.randn(1, 512, 6)])
    assert _largest_result(fast) == 512 * 64

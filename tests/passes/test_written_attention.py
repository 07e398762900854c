"""Attention that is written out with `matmul` and `softmax` runs on the attention kernel, and means what it did."""

import pytest
import torch
import transformers as hf

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, net
from tests.passes.test_padding import mask_of, skipping

FUSED = {
    "plain": lambda s, hidden, bias: s,
    "scaled": lambda s, hidden, bias: (s / 3).mul(2),
    "biased": lambda s, hidden, bias: (bias - s + 1) * 0.5 + bias[:1],
    "scaled by a tensor": lambda s, hidden, bias: s * 2 / bias[..., :1].exp() + bias,
    "filled": lambda s, hidden, bias: s.masked_fill(hidden, -1e4),
    "filled with infinity": lambda s, hidden, bias: torch.where(~hidden, s / 2, -torch.inf),
    "biased, then filled": lambda s, hidden, bias: (s + bias).masked_fill(hidden, -torch.inf),
    "a fill that a bias equals": lambda s, hidden, bias: (s + bias).masked_fill(hidden, -1),
    "added infinity": lambda s, hidden, bias: s + torch.where(hidden, -torch.inf, 0),
}
LEFT = {
    "capped": lambda s, hidden, bias: s.tanh(),
    "biased, then scaled by a tensor": lambda s, hidden, bias: (s + bias) * bias[..., :1],
    "twice": lambda s, hidden, bias: s + s * bias,
    "filled, then biased": lambda s, hidden, bias: s.masked_fill(hidden, -9) + bias,
}


def attends(fast):
    return any("attention" in step.operators for step in torchweld.explain(fast).steps)


@pytest.mark.parametrize(
    ("name", "leading"), [*((name, (2, 3)) for name in FUSED | LEFT), ("biased", (4,)), ("filled", (2, 2, 3))], ids=str
)
@torch.no_grad()
def test_eagers_answer_with_hidden_rows_and_nan(name, leading):
    model = net(lambda self, q, k, v, *rest: (FUSED | LEFT)[name](q @ k.mT, *rest).softmax(-1) @ v)
    fast = torchweld.optimize(model)
    torch.manual_seed(0)
    for queries, keys in ((5, 19), (50, 7), (1, 9)):
        q, k, v = torch.randn(*leading, queries, 8), torch.randn(*leading, keys, 8), torch.randn(*leading, keys, 5)
        hidden, bias = torch.rand(queries, keys) < 0.3, torch.randn(leading[-1], 1, keys).round()
        hidden[3:4] = hidden[:, 2] = True
        k[0, ..., 2, 0] = torch.nan
        torch.testing.assert_close(fast(q, k, v, hidden, bias), model(q, k, v, hidden, bias), equal_nan=True)
    assert attends(fast) == (name in FUSED)
    assert_only_kernels_ran(fast)


@torch.no_grad()
def test_weights_that_the_caller_gets_are_computed():
    model, x = net(lambda self, x: ((weights := (x @ x.mT).softmax(-1)) @ x, weights)), torch.randn(2, 5, 4)
    assert_same((fast := torchweld.optimize(model))(x), model(x))
    assert not attends(fast)


@torch.no_grad()
def test_padding_is_skipped_beside_a_bias_for_positions():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = hf.MPNetForSequenceClassification(hf.MPNetConfig(vocab_size=50, initializer_range=0.2, **sizes)).eval()
    fast = torchweld.optimize(model)
    for mask in map(mask_of, ("right", "left", "holes", "a row of padding")):
        inputs = {"input_ids": torch.randint(3, 50, mask.shape), "attention_mask": mask}
        assert_same(fast(**inputs).logits, model(**inputs).logits)
    assert sum(skipping(fast)) == 8

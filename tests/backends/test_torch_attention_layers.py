"""Torch's own attention layers, in the modes where eager takes a fused path and in those where it does not."""

import pytest
import torch
from torch import nn

import torchweld

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PADDINGS = [
    torch.tensor(rows).bool()
    for rows in (
        [[0, 0, 0, 1, 1], [0, 0, 0, 0, 1]],
        [[1, 0, 0, 0, 0], [0, 0, 1, 0, 1]],
        [[0, 0, 0, 0, 0], [0, 0, 0, 0, 0]],
        [[0, 0, 0, 0, 1], [1, 1, 1, 1, 1]],
    )
]
CAUSAL = torch.ones(5, 5).triu(1).bool()


class Scaled(nn.TransformerEncoder):
    def forward(self, src, **options):
        return super().forward(src * 2, **options)


def encoder(kind=nn.TransformerEncoder, heads=2, norm_first=False, **options):
    layer = nn.TransformerEncoderLayer(8, heads, 16, dropout=0.0, batch_first=True, norm_first=norm_first)
    return kind(layer, 2, nn.LayerNorm(8), **options).eval()


def check(model, call, gradients=False, is_compiled=True):
    fast = torchweld.optimize(model)
    with torch.set_grad_enabled(gradients):
        for padding in PADDINGS:
            x = torch.randn(2, 5, 8)
            actual, expected = call(fast, x, padding), call(model, x, padding)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True, check_stride=True)
    engines = {step.engine for step in torchweld.explain(fast).steps}
    assert (engines == {"native"}) == is_compiled, torchweld.explain(fast)


def padded(model, x, padding):
    return model(x, src_key_padding_mask=padding)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_encoder_with_padding(training, gradients):
    check(encoder().train(training), padded, gradients)


@pytest.mark.parametrize("options", [{"enable_nested_tensor": False}, {"norm_first": True}, {"heads": 1}], ids=str)
def test_encoder_that_does_not_nest(options):
    check(encoder(**options), padded)


def test_frozen_encoder_with_gradients_on():
    check(encoder().requires_grad_(False), padded, gradients=True)


@pytest.mark.parametrize("options", [{"mask_check": False}, {"kind": Scaled}], ids=["unchecked", "subclass"])
def test_encoder_whose_nesting_is_left_to_eager(options):
    check(encoder(**options), padded, is_compiled=False)


def test_encoder_reads_a_finite_mask_as_flags():
    check(encoder(), lambda model, x, padding: padded(model, x, padding * -1.0))


def test_encoder_with_two_masks():
    check(encoder(), lambda model, x, padding: model(x, CAUSAL, padding, is_causal=True))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_with_padding(need_weights):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    check(attention, lambda model, x, padding: model(x, x, x, padding, need_weights))

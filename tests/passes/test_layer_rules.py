import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.modules import Function, compare
from tests.support.tensors import values, with_specials

IMAGE, LARGER = values(2, 6, 7, 9), values(3, 6, 10, 8)


def _with_random_weights(module):
    for position, tensor in enumerate(module.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(values(*tensor.shape, seed=position).abs() + 0.1)
    return module


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum(), x.mean((0, -1)), x.prod(1, keepdim=True), x.amin((1, 2)), x.sum(1, dtype=torch.int32)),
        lambda x: (x.max(), x.min(2), x.argmax(), x.round().argmin(1, keepdim=True)),
        lambda x: ((x > 1).any(1), (x > -2).all((0, 3)), (x > 0).sum(-1)),
        lambda x: (x.var(1), x.std((2, 3), correction=0), torch.var_mean(x.tanh(), 0, keepdim=True), x.logsumexp(1)),
        lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, math.inf, -math.inf)],
        lambda x: (x.softmax(1), x.log_softmax(-1), F.normalize(x), x.half().softmax(-1, dtype=torch.float32)),
    ],
)
def test_reductions(function):
    compare(function, IMAGE, then=[(LARGER,), (with_specials(IMAGE),)])


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(9),
        nn.LayerNorm((7, 9), bias=False),
        nn.RMSNorm(9),
        nn.GroupNorm(3, 6),
        nn.BatchNorm2d(6),
        nn.BatchNorm2d(6, track_running_stats=False),
        nn.InstanceNorm2d(6, affine=True),
    ],
    ids=repr,
)
def test_norms(norm):
    others = [(IMAGE.contiguous(memory_format=torch.channels_last),), (with_specials(IMAGE, [math.nan]),)]
    compare(_with_random_weights(norm), IMAGE + 30, then=others, tolerance=1e-4)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_modes(mode):
    compare(lambda x: F.pad(x, (2, 1, 0, 3), mode), IMAGE, then=[(LARGER,)])
    compare(nn.Conv2d(6, 4, 3, padding=(1, 2), padding_mode=mode.replace("constant", "zeros")), IMAGE)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(6, 4, (2, 4), padding="same", dilation=(3, 1)),
        nn.ConvTranspose2d(6, 9, 3, stride=(2, 3), padding=1, output_padding=(1, 2), groups=3),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 5)),
        nn.AdaptiveMaxPool3d(2),
        nn.PReLU(6),
        nn.PixelUnshuffle(1),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers(layer):
    compare(layer, IMAGE, then=[(LARGER,)])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a @ b, a[0] @ b, a @ b[0], a[0, 0] @ b[0], torch.einsum("bij,bjk->ik", a, b)),
        lambda a, b: torch.baddbmm(b[:, :1], a, b, beta=0.5, alpha=-2),
        lambda a, b: torch.addmm(b[0, 0] * math.nan, a[0], b[0], beta=0),
    ],
)
def test_products(function):
    compare(function, values(2, 3, 5), values(2, 5, 7), then=[(values(1, 4, 6), values(1, 6, 1))])


def test_attention_with_a_boolean_mask_and_grouped_heads():
    def function(query, key, mask):
        return F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)

    compare(function, values(2, 4, 5, 8), values(2, 2, 3, 8), values(5, 3, dtype=torch.bool))


def test_the_log_sum_exp_of_attention_comes_from_aten():
    report = compare(lambda x: torch._scaled_dot_product_flash_attention_for_cpu(x, x, x), IMAGE, native=False)
    assert "log-sum-exp" in report.fallbacks[0].reason


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: (x[at - 2], x[:, at], x[at, :, at[0]], x[:, at, at], x.index_select(2, at[0].int())),
        lambda x, at: (x.gather(1, at[None, None].expand(2, 1, 2, 3)), F.embedding(at, x[0, 0])),
        lambda x, _: (x.flip(1, 3), x.roll(2, 2), x.tril(1), x[:1].repeat(2, 1, 2, 1), torch.stack([x, -x], 2)),
        lambda x, _: [part * 2 for part in (*x.split(4, 1), x[1, ::2, -3:], x.unfold(3, 3, 2), x.diagonal(0, 1, 2))],
    ],
)
def test_look_ups_and_views(function):
    indices = torch.tensor([[0, 1, 1], [1, 0, 1]])
    compare(function, IMAGE, indices, then=[(LARGER, indices)])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_upsampling(mode):
    compare(lambda x: F.interpolate(x, scale_factor=2, mode=mode), IMAGE, then=[(LARGER,)])
    compare(Function(lambda x: F.interpolate(x, (5, 13), mode=mode)), IMAGE)

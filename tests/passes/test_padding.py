"""Positions that cannot reach a result are not computed, and nothing that the caller gets changes."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, net, reasons
from tests.serving import tiny
from tests.serving.generators import SIZES
from tests.support.precision import error
from torchweld._backends.native import inner_product
from torchweld._codegen.isa import ISAS
from torchweld._ir import compute
from torchweld._ir.graph import nodes_of
from torchweld._runtime import program

MASKS = {
    "right": ["111111111", "111100000", "100000000"],
    "left": ["111111111", "000001111", "000000001"],
    "holes": ["101101101", "011000110", "000010000"],
    "a row of padding": ["000000000", "111100000", "000000000"],
    "none": ["1"],
    "long": ["1" * 130, "1" * 49 + "0" * 81, "0" * 30 + "1" * 100],
}
POOLS = {
    "mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1),
    "max": lambda x, mask: x.masked_fill(mask[..., None].expand_as(x) == 0, -1e9).amax(1),
    "first": lambda x, mask: x[:, 0].tanh(),
    "last two": lambda x, mask: x[:, -2:] * 2,
    "gathered": lambda x, mask: x.gather(1, (mask.sum(1) - 1).clamp(min=0)[:, None, None].expand(-1, 1, x.shape[2])),
    "indexed": lambda x, mask: x[torch.arange(x.shape[0]), mask.sum(1) - 1],
}


def mask_of(name):
    return torch.tensor([list(map(int, row)) for row in MASKS[name]])


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x, mask):
        q, k, v = (each.unflatten(2, (-1, 16)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.norm(x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)))


def encoder(pool, hidden=-torch.inf, width=32):
    def forward(self, x, mask):
        added = torch.where(mask[:, None, None] != 0, 0.0, hidden)
        return pool(self.second(self.first(x, added), added), mask)

    torch.manual_seed(0)
    return net(forward, first=Block(width), second=Block(width))


def skipping(fast):
    """Whether each linear layer of the last call skips."""
    graph = next(each.latest.graph for each in reversed(fast.forward.compiled()) if each.latest)
    return ["runs" in layer.kwargs for layer in nodes_of(graph, compute.linear)]


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """What is skipped holds NaN, so any use of it shows."""
    take = program._take_workspace

    def filled(nbytes):
        (workspace := take(nbytes))._pages[:nbytes].fill_(255)
        return workspace

    monkeypatch.setattr(program, "_take_workspace", filled)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("pool", "hidden"), list(zip(POOLS, [-torch.inf, torch.finfo().min] * 3)))
def test_each_pooling_with_each_padding(pool, hidden):
    model = encoder(POOLS[pool], hidden)
    fast = torchweld.optimize(model)
    for mask in map(mask_of, MASKS):
        x = torch.randn(*mask.shape, 32)
        assert_same(fast(x, mask), model(x, mask))
    assert skipping(fast) == [True] * 4
    assert_only_kernels_ran(fast)


def test_winograds_inner_product_skips_it_too(monkeypatch):
    monkeypatch.setattr(inner_product, "has_spare_adders", lambda isa: True)
    monkeypatch.setattr(inner_product, "_LARGE", 0)
    monkeypatch.setattr("torchweld._api.isa_or_warn", lambda: ISAS["avx512"])
    scalings, launch = [], inner_product.launch_scale_rows
    monkeypatch.setattr(inner_product, "launch_scale_rows", lambda *args: scalings.append(args[-1]) or launch(*args))
    model = encoder(POOLS["mean"], width=256)
    fast = torchweld.optimize(model)
    for mask in map(mask_of, MASKS):
        x = torch.randn(*mask.shape, 256)
        assert_same(fast(x, mask), model(x, mask))
    assert scalings[0] is not None
    assert skipping(fast) == [True] * 4
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize(
    ("pool", "skips"),
    [
        (lambda x, mask: x, False),
        (lambda x, mask: x.mean(1), False),
        (lambda x, mask: (POOLS["mean"](x, mask), x[:, :, 0]), False),
        (lambda x, mask: (x * mask[..., None] + x * 0.01).sum(1), False),
        (lambda x, mask: (x * mask.flip(1)[..., None]).sum(1), True),
        (lambda x, mask: x.reciprocal() * mask[..., None], False),  # which might be NaN
        (lambda x, mask: (x * (x.square().mean(2, True) + 1e-6).rsqrt() * mask[..., None]).sum(1), True),
        (lambda x, mask: (x[:, 0] + 1, POOLS["mean"](x, mask)), True),
        (lambda x, mask: x[:, 0], False),  # the view's memory has them
    ],
)
def test_padding_that_the_caller_can_see_is_computed(pool, skips):
    model, mask, x = encoder(pool), mask_of("right"), torch.randn(3, 9, 32)
    fast = torchweld.optimize(model)
    for _ in range(2):
        torch.testing.assert_close(fast(x, mask), model(x, mask), atol=1e-3, rtol=1e-2)
    assert skipping(fast) == [skips] * 4
    assert_only_kernels_ran(fast)


def test_a_mask_that_only_lowers_the_scores_hides_nothing():
    model, mask, x = encoder(POOLS["mean"], hidden=-2.0), mask_of("right"), torch.randn(3, 9, 32)
    fast = torchweld.optimize(model)
    assert_same(fast(x, mask), model(x, mask))
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize(("value", "pool"), [(torch.nan, "last two"), (torch.inf, "mean"), (3e38, "mean")])
def test_what_eager_would_pass_on_from_padding_is_passed_on(value, pool):
    model, mask, x = encoder(POOLS[pool]), mask_of("right"), torch.randn(3, 9, 32)
    fast = torchweld.optimize(model)
    fast(x, mask)
    x[1, 5] = value
    assert model(x, mask)[1].isnan().all()
    torch.testing.assert_close(fast(x, mask), model(x, mask), equal_nan=True)
    assert any("padding" in reason for reason in reasons(fast))


def test_a_division_by_zero_in_later_padding_is_passed_on():
    def forward(self, x, mask):
        hidden = self.first(x, shown := mask[:, None, None] > 0) * mask[..., None]
        return POOLS["mean"](self.second(hidden / hidden.norm(dim=2, keepdim=True), shown), mask)

    model, mask, x = net(forward, first=Block(), second=Block()), mask_of("right"), torch.randn(3, 9, 32)
    fast = torchweld.optimize(model)
    assert_same(fast(x, mask | 1), model(x, mask | 1))
    assert fast(x, mask)[1].isnan().all() and any("padding" in reason for reason in reasons(fast))


@pytest.mark.parametrize("nests", [False, True])
def test_torchs_own_encoder(nests):
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 2, None, nests)
    model = net(lambda self, x, mask: POOLS["mean"](self.layers(x, None, mask == 0), mask), layers=layers)
    fast, x = torchweld.optimize(model), torch.randn(3, 9, 32)
    for mask in map(mask_of, ("right", "left", "holes")):
        assert_same(fast(x, mask), model(x, mask))
    assert skipping(fast) == [True] * 8 and not reasons(fast)
    mask = mask_of("a row of padding")
    torch.testing.assert_close(fast(x, mask), model(x, mask), equal_nan=True)


def test_a_bad_token_in_the_padding_raises():
    fast, inputs = torchweld.optimize(tiny.bert(hf.BertForSequenceClassification)), tiny.tokens(2, 8)
    fast(**inputs)
    inputs["input_ids"][1, -1] = 999
    with pytest.raises(IndexError):
        fast(**inputs)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dtype": torch.int8}, {"engine": "onednn"}], ids=str)
def test_other_precisions_and_engines(options):
    model, mask, x = encoder(POOLS["mean"]), mask_of("long"), torch.randn(3, 130, 32)
    for more in ({}, {"calibration": [(x, mask)]})[: 1 + ("dtype" in options)]:
        fast = torchweld.optimize(model, **options, **more)
        assert error(fast(x, mask), model(x, mask)) < 0.02 and all(skipping(fast)) and reasons(fast) == []


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.bert(hf.BertForSequenceClassification, layers=2),
        lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**SIZES, use_cache=False)).eval(),
        lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**SIZES)).eval(),
    ],
    ids=["bert", "llama", "roberta"],
)
def test_a_classifier(build):
    model = build()
    fast = torchweld.optimize(model)
    for mask in map(mask_of, ("right", "left", "holes", "a row of padding")):
        inputs = {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask}
        assert_same(fast(**inputs).logits, model(**inputs).logits)
    assert sum(skipping(fast)) >= 8 and not reasons(fast)

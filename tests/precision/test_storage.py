"""What passes between layers of lower precision is stored in bf16, and nothing else is."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.support.modules import Function
from tests.support.precision import error
from torchweld._ir.graph import shape_of
from torchweld._passes import precision, storage


def _attend(self, x, features=16):
    query, key, value = self.inputs(x).view(2, 9, 3, -1, features).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    return self.outputs(attended), key, attended


def _attention_precision(forward, **options):
    model = Function(forward, inputs=nn.Linear(48, 144), outputs=nn.Linear(48, 48)).eval()
    fast, x = torchweld.optimize(model, **options), torch.randn(2, 9, 48)
    for actual, expected in zip(fast(x), model(x)):
        assert actual.dtype == torch.float32
        assert error(actual, expected) < 2e-2
    (step,) = (step for step in torchweld.explain(fast).steps if "attention" in step.operators[0])
    assert step.engine == "native"
    return step.precision


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, None], ids=str)
@pytest.mark.parametrize("row", ["avx512_bf16", "avx512_vnni"])
def test_attention_between_lowered_layers_takes_the_bf16_dot(use_isa, row, dtype):
    use_isa(row)
    found = _attention_precision(lambda self, x: _attend(self, x)[:1], dtype=dtype)
    assert found == ("bf16" if dtype and row == "avx512_bf16" else "fp32")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: _attend(self, x)[:2],
        lambda self, x: _attend(self, x)[::2],
        lambda self, x: [torch.add(*_attend(self, x)[::2])],
        lambda self, x: _attend(self, x, features=3)[:1],
    ],
    ids=["keys returned", "result returned", "result as a residual", "odd features"],
)
def test_attention_stays_in_fp32(use_isa, forward):
    use_isa("avx512_bf16")
    assert _attention_precision(forward, dtype=torch.bfloat16) == "fp32"


@pytest.mark.parametrize(
    ("row", "dtype", "rounded"),
    [
        ("avx512_bf16", torch.bfloat16, 1),
        ("avx512_bf16", torch.int8, 1),
        ("avx512_bf16", None, 0),
        ("avx2", torch.int8, 0),
    ],
)
def test_a_shortcut_is_stored_in_bf16(use_isa, monkeypatch, row, dtype, rounded):
    use_isa(row)
    layers = {name: nn.Conv2d(16, 16, 1) for name in "abc"}
    model = Function(lambda self, x: self.c((self.a(x) + self.b(x)).relu()), **layers).eval()
    x, seen, round_nodes = torch.randn(2, 16, 5, 5), [], storage._round
    monkeypatch.setattr(storage, "_round", lambda nodes: (seen.append(len(nodes)), round_nodes(nodes)))
    fast = torchweld.optimize(model, dtype=dtype, calibration=[x] if dtype == torch.int8 else None)
    assert error(fast(x), model(x)) < 4e-2
    assert max(seen, default=0) == rounded
    assert fast(x.index_fill(1, torch.tensor(3), torch.nan)).isnan().all()


def _rounded_shapes(monkeypatch):
    shapes, round_nodes = [], storage._round
    monkeypatch.setattr(storage, "_round", lambda nodes: (shapes.append(shape_of(nodes[0])), round_nodes(nodes)))
    return shapes


@pytest.mark.parametrize(
    ("row", "between", "is_returned", "is_rounded"),
    [
        ("avx512_bf16", F.gelu, False, True),
        ("avx512_bf16", F.gelu, True, False),
        ("avx512_bf16", lambda x: x + 300, False, False),  # its channels are centred
        ("avx2", F.gelu, False, False),
    ],
)
def test_an_activation_before_a_per_token_layer(use_isa, monkeypatch, row, between, is_returned, is_rounded):
    def forward(self, x):
        return [self.down(hidden := between(self.up(x))), *[hidden] * is_returned]

    use_isa(row)
    torch.manual_seed(0)
    model = Function(forward, up=nn.Linear(32, 96), down=nn.Linear(96, 32)).eval()
    x, shapes = 4 * torch.randn(200, 32), _rounded_shapes(monkeypatch)
    fast = torchweld.optimize(model, dtype=torch.int8, calibration=[x])
    (actual, *_), (expected, *_) = fast(x), model(x)
    assert error(actual - expected.mean(0), expected - expected.mean(0)) < 3e-2
    assert [shape[-1] for shape in shapes[:1]] == [96] * is_rounded
    assert fast(x.index_fill(0, torch.tensor(3), torch.nan))[0].isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("row", ["avx512_bf16", "avx2"])
def test_a_chain_of_residual_sums_is_not_rounded_at_each_block(use_isa, monkeypatch, row):
    def forward(self, x):
        x = self.first(x).relu()
        for block in self.blocks:
            x = (x + 0.05 * block(x)).relu()
        return x

    use_isa(row)
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1)) for _ in range(12))
    model, x = Function(forward, first=nn.Conv2d(32, 32, 1), blocks=blocks).eval(), torch.randn(4, 32, 6, 6)
    shapes = _rounded_shapes(monkeypatch)
    kept = torchweld.optimize(model, dtype=torch.int8, calibration=[x])
    assert len(shapes) > 10 if row == "avx512_bf16" else not shapes
    monkeypatch.setattr(precision, "_HIDES_A_PASS", math.inf)
    decoded = torchweld.optimize(model, recipe=torchweld.recipe_of(kept))
    assert error(kept(x), model(x)) < 0.7 * error(decoded(x), model(x))
    assert {step.engine for step in torchweld.explain(kept).steps} == {"native"}
    assert kept(x.index_fill(1, torch.tensor(3), torch.nan)).isnan().all()


@pytest.mark.parametrize(("frail", "width", "expected"), [(1, 96, "bf16"), (1, 8, "int8"), (2, 96, "int8")])
def test_a_cheap_layer_after_the_stem_gets_bf16_if_that_clearly_helps(use_isa, frail, width, expected):
    use_isa("avx2")
    torch.manual_seed(0)
    sizes = [(3, 16, 3), (16, 16, 1), (16, width, 1), (width, width, 5), (width, 16, 1)]
    model = nn.Sequential(*(nn.Conv2d(*each) for each in sizes)).eval()
    with torch.no_grad():  # the frail layer's input lies far from zero, and the layer takes that away
        model[frail - 1].bias += 8
        model[frail].bias -= 8 * model[frail].weight.sum((1, 2, 3))
    fast = torchweld.optimize(model, dtype=torch.int8, calibration=[x := torch.randn(4, 3, 24, 24)])
    assert list(torchweld.recipe_of(fast).precisions.values()) == ["int8", expected, "int8", "int8", "int8"]
    assert error(fast(x), model(x)) < 4e-2 or expected == "int8"
    assert ("bf16 widened" in {step.precision for step in torchweld.explain(fast).steps}) == (expected == "bf16")

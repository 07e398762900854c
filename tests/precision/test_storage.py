"""What passes between layers of lower precision is stored in bf16, and nothing else is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.support.modules import Function
from tests.support.precision import error
from torchweld._passes import storage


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
    precision = _attention_precision(lambda self, x: _attend(self, x)[:1], dtype=dtype)
    assert precision == ("bf16" if dtype and row == "avx512_bf16" else "fp32")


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

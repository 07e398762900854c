"""Backward skips the rows whose gradient is zero, as those of padding are."""

import pytest
import torch
from torch import nn

import torchweld
from torchweld._backends.native import products


@pytest.mark.parametrize("spoilt", [None, "input", "weight"])
def test_gradients_are_eagers(spoilt, monkeypatch):
    searches, search = [], products.live_rows
    monkeypatch.setattr(products, "live_rows", lambda *a, **k: searches.append(k["is_paired"]) or search(*a, **k))
    torch.manual_seed(0)
    # Not GELU: eager's gives infinity on AVX2, where it gives NaN on AVX-512.
    model, x = nn.Sequential(nn.Linear(70, 1100), nn.SiLU(), nn.Linear(1100, 19)), torch.randn(3, 101, 70)
    fast, sources = torchweld.optimize(model), [x.requires_grad_(), *model.parameters()]
    with torch.no_grad():
        x[1, 60, 69] = torch.nan if spoilt == "input" else 1
        model[0].weight[1099, 3] = torch.inf if spoilt == "weight" else 1
    for lengths in ([101, 40, 0], [0, 0, 0], [101] * 3, [1, 7, 100]):
        given = torch.randn(3, 101, 19) * (torch.arange(101) < torch.tensor(lengths)[:, None])[..., None]
        given[0, 3, :18] = 0
        found = [torch.autograd.grad(each(x), sources, given) for each in (fast, model)]
        found = [[part.where(part.isfinite(), torch.nan) for part in each] for each in found]
        torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3, equal_nan=True)
    assert set(searches) == {False, True} and not torchweld.explain(fast).fallbacks

import pytest
import torch
from torch import nn

import torchweld
from torchweld._codegen import jit


@pytest.mark.parametrize(
    ("stages", "shown"),
    [
        ("", []),
        ("graph", ["graph: traced", "graph: fused", "= linear("]),
        ("Plan, asm", ["plan: for these sizes", "plan: a new template", "[7, 4]: native fp32", "asm: ", "Contraction"]),
    ],
)
@torch.no_grad()
def test_the_named_stages_are_printed(stages, shown, monkeypatch, capsys):
    monkeypatch.setenv("TORCHWELD_DEBUG", stages)
    monkeypatch.setattr(jit, "_codes", {})
    fast = torchweld.optimize(nn.Linear(8, 4).eval())
    for rows in (5, 7):
        fast(torch.randn(rows, 8))
    text = capsys.readouterr().err
    assert all(part in text for part in shown)
    assert all((f"== torchweld {name}" in text) == (name in stages.lower()) for name in ("graph", "plan", "asm"))


@torch.no_grad()
def test_an_unknown_stage_is_named(monkeypatch):
    monkeypatch.setenv("TORCHWELD_DEBUG", "graph,kernels")
    with pytest.raises(ValueError, match="no stage 'kernels'"):
        torchweld.optimize(nn.Linear(8, 4).eval())(torch.randn(2, 8))

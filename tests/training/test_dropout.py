import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same
from tests.support.modules import Function
from torchweld._backends.native.dropout import _draw, matches_torch
from torchweld._codegen.isa import ISAS


@pytest.mark.parametrize("row", ["avx512", "avx2"])
@pytest.mark.parametrize("chance", [0.0, 0.9, 1.0])
def test_the_kernel_carries_on_torchs_stream(row, chance):
    assert matches_torch(ISAS[row])
    ours, theirs = (torch.Generator().manual_seed(7) for _ in range(2))
    for count in (312, 1, 17, 311, 312, 624, 5000):
        flips = torch.ones(count + 64, dtype=torch.bool)
        _draw(ISAS[row], ours, flips[:count], chance)
        assert torch.equal(flips[:count], torch.empty(count, dtype=torch.bool).bernoulli_(chance, generator=theirs))
        assert flips[count:].all()
        assert torch.rand((), generator=ours) == torch.rand((), generator=theirs)  # leaves an odd number of words


@pytest.mark.parametrize(
    "layer",
    [nn.Dropout(0.3), nn.Dropout(0.3, inplace=True), nn.Dropout2d(0.5), nn.AlphaDropout(0.2), nn.Dropout(1.0)],
    ids=str,
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_seed_gives_eagers_masks(layer, memory_format):
    model = Function(lambda self, x: self.layer(x * 2) + F.dropout(x.mT, 0.5).mT, layer=layer).train()
    fast, x = torchweld.optimize(model), torch.randn(3, 5, 6, 7).contiguous(memory_format=memory_format)
    outcomes = []
    for each in (fast, model):
        torch.manual_seed(0)
        outcomes.append((each(x), each(x), torch.rand(3)))
    assert_same(*outcomes)
    assert_only_kernels_ran(fast)

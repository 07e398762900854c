"""A mixture of experts runs on kernels, which read only the experts that were chosen."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same_call, net, reasons
from tests.serialize.forging import parts_of
from tests.support.precision import error
from torchweld._codegen.isa import ISAS

pytestmark = pytest.mark.filterwarnings("ignore::torchweld.AccuracyWarning")


class Mixture(nn.Module):
    def __init__(self, width=72, inner=44, experts=6, chosen=2):
        super().__init__()
        torch.manual_seed(0)
        self.router, self.chosen = nn.Linear(width, experts, bias=False), chosen
        self.up = nn.Parameter(torch.randn(experts, inner, width) / 8)
        self.down = nn.Parameter(torch.randn(experts, inner, width) / 8)  # stored the other way round
        self.eval()

    def forward(self, x):
        shares, experts = self.router(x).softmax(-1).topk(self.chosen)
        ordered, order = experts.flatten().sort()
        ends = ordered.float().histc(len(self.up), 0, len(self.up) - 1).cumsum(0, dtype=torch.int32)
        hidden = F.grouped_mm(x[order // self.chosen], self.up.mT, offs=ends).relu()
        rows = F.grouped_mm(hidden, self.down, offs=ends)
        rows = torch.empty_like(rows).index_copy(0, order, rows)
        return (rows.unflatten(0, shares.shape) * shares[..., None]).sum(1), experts


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("isa", ["avx2", "avx512_vnni"])
@pytest.mark.parametrize(
    ("dtype", "bound"), [(None, 1e-5), (torch.bfloat16, 1e-2), (torch.int8, 2e-2), (torch.int4, 0.15)], ids=str
)
def test_any_number_of_tokens_in_each_precision(isa, dtype, bound, monkeypatch):
    monkeypatch.setattr(torchweld._api, "isa_or_warn", lambda: ISAS[isa])
    model = Mixture()
    fast = torchweld.optimize(model, dtype=dtype)
    for tokens in (5, 1, 2, 700, 33):
        x = torch.randn(tokens, 72)
        (mine, chosen), (theirs, expected) = fast(x), model(x)
        assert torch.equal(chosen, expected) and error(mine, theirs) < bound  # the router is never rounded
    assert_only_kernels_ran(fast)


def test_deep_experts_are_summed_in_blocks():
    model = Mixture(width=9000, inner=40, experts=3, chosen=1)
    fast = torchweld.optimize(model)
    for tokens in (1, 400):
        x = torch.randn(tokens, 9000)
        assert error(fast(x)[0], model(x)[0]) < 1e-5
    assert_only_kernels_ran(fast)


def test_an_expert_that_is_not_chosen_is_not_read():
    model, x = Mixture(), torch.randn(2, 72)
    expected, chosen = model(x)
    for expert in set(range(6)) - set(chosen.flatten().tolist()):
        model.up[expert] = model.down[expert] = torch.nan
    fast = torchweld.optimize(model)
    assert error(fast(x)[0], expected) < 1e-5
    assert_only_kernels_ran(fast)


def test_equal_scores_choose_as_in_eager():
    model, x = Mixture(experts=20, chosen=3), torch.randn(9, 72)
    fast, x[2] = torchweld.optimize(model), 0
    assert_same_call(fast, model, x)
    assert_only_kernels_ran(fast)
    model.router.weight[10:] = model.router.weight[:10]
    assert_same_call(fast, model, x)
    assert any("experts are tied" in reason for reason in reasons(fast))
    x[3] = torch.nan
    assert torch.equal(fast(x)[1], model(x)[1])


def test_gradients_are_eagers():
    model, x = Mixture(), torch.randn(9, 72)
    with torch.enable_grad():
        found = [
            torch.autograd.grad(each(x)[0].square().sum(), model.up) for each in (torchweld.optimize(model), model)
        ]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"calibration": [torch.randn(200, 72)]}, {"engine": "aten"}], ids=lambda each: " ".join(each)
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_a_file_holds_the_rounded_experts(dtype, options, tmp_path):
    model, x = Mixture(), torch.randn(9, 72)
    fast = torchweld.optimize(model, dtype=dtype, **options)
    assert error(fast(x)[0], model(x)[0]) < 0.15
    torchweld.save(fast, path := tmp_path / "model.weld")
    assert torch.equal(torchweld.load(path)(x)[0], fast(x)[0]) and not {"up", "down"} & parts_of(path)[1].keys()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.topk(2).indices,
        lambda self, x: x.long().flatten().sort()[0].float().histc(4, 0, 8),
        lambda self, x: x.long().flatten().sort(descending=True)[0].float().histc(4, 0, 3),
    ],
)
def test_other_uses_stay_in_aten(function):
    model = net(function)
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.rand(3, 5) * 4)
    assert any("no kernel for this operator" in reason for reason in reasons(fast))


def test_keys_out_of_range_are_counted_by_eager():
    model = net(lambda self, x: x.sort()[0].float().histc(4, 0, 3))
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.tensor([3, 0, 3, 1]))
    assert_only_kernels_ran(fast)
    assert_same_call(fast, model, torch.tensor([3, -1, 9, 1]))

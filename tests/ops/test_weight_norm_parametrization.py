import copy

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize

from torchweld import ops


def ours_and_stock(dim, device="cpu"):
    layer = torch.nn.ConvTranspose1d(6, 4, 3, device=device)
    return ops.apply_weight_norm(copy.deepcopy(layer), dim=dim), parametrizations.weight_norm(layer, dim=dim)


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_trains_as_the_stock_one_does(kernels_only, device, dim):
    ours, stock = ours_and_stock(dim, device)
    x = torch.randn(2, 6, 9, device=device)
    for layer in (ours, stock):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.backends.cudnn.flags(enabled=False):  # its TF32 would magnify the last bit
                layer(x).square().mean().backward()
            optimizer.step()
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_the_weight_comes_from_the_fused_operator():
    ours, _ = ours_and_stock(1)
    assert "FusedWeightNorm" in ours.weight.grad_fn.name()


def test_checkpoints_move_both_ways():
    (ours, _), (other, stock) = ours_and_stock(1), ours_and_stock(1)
    stock.load_state_dict(ours.state_dict())
    other.load_state_dict(stock.state_dict())
    torch.testing.assert_close(stock.weight, ours.weight)
    assert torch.equal(other.weight, ours.weight)


def test_loads_checkpoints_with_weight_g_and_weight_v():
    ours, _ = ours_and_stock(0)
    v, g = torch.randn(6, 4, 3), torch.rand(6, 1, 1)
    ours.load_state_dict({"weight_v": v, "weight_g": g, "bias": torch.zeros(4)})
    torch.testing.assert_close(ours.weight, torch._weight_norm(v, g, 0))


def test_can_be_assigned_copied_and_removed():
    ours, _ = ours_and_stock(1)
    weight = torch.randn(6, 4, 3)
    ours.weight = weight.clone()
    torch.testing.assert_close(copy.deepcopy(ours).weight, weight)
    parametrize.remove_parametrizations(ours, "weight")
    assert list(ours.state_dict()) == ["bias", "weight"]
    torch.testing.assert_close(ours.weight, weight)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "kernel"}, ValueError, "Linear has no parameter or buffer named 'kernel'"),
        ({"dim": 2}, IndexError, "dim 2"),
    ],
)
def test_a_refusal_leaves_the_module_alone(options, error, message):
    layer = torch.nn.Linear(3, 2)
    with pytest.raises(error, match=message):
        ops.apply_weight_norm(layer, **options)
    assert not parametrize.is_parametrized(layer)

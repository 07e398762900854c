"""`EmbeddingBag` runs on a kernel that reads the table where it lies."""

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same_call, assert_same_error


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("options", [{}, {"include_last_offset": True, "padding_idx": 2}], ids=str)
@pytest.mark.parametrize(("mode", "width"), [("sum", 5), ("mean", 64), ("max", 77)])
def test_each_mode(mode, width, options):
    model = nn.EmbeddingBag(9, width, mode=mode, **options).eval()
    fast = torchweld.optimize(model)
    for sizes, dtype in (([3, 0, 1, 7], torch.int64), ([0, 4, 0], torch.int64), ([20] * 300, torch.int32)):
        ends = torch.tensor([0, *sizes]).cumsum(0).to(dtype)
        indices, offsets = torch.randint(9, (sum(sizes),), dtype=dtype), ends if options else ends[:-1]
        assert_same_call(fast, model, indices, offsets)
        if mode == "sum":
            assert_same_call(fast, model, indices, offsets, per_sample_weights=torch.randn(len(indices)))
    assert_same_call(fast, model, torch.randint(9, (6, 4)))
    assert_only_kernels_ran(fast)


def test_the_table_is_not_copied():
    model, indices = nn.EmbeddingBag(9, 8).eval(), torch.randint(9, (6, 4))
    fast = torchweld.optimize(model)
    fast(indices)
    (plan,) = (
        each
        for each in fast.forward.compiled()[0].executables()[0].plans.values()
        if 6 in each.sizes.symbols.values() and 4 in each.sizes.symbols.values()
    )
    assert model.weight.data_ptr() in [each.data_ptr() for each in plan.program._constants.values()]
    model.weight.data[indices[0, 0]] = 7
    assert_same_call(fast, model, indices)


@pytest.mark.parametrize(
    ("indices", "offsets"), [([1, 9, 2], [0, 1]), ([1, -1, 2], [0, 1]), ([1, 2, 3], [1, 2]), ([1, 2, 3], [0, 4])]
)
def test_bad_input_raises_eagers_error(indices, offsets):
    model = nn.EmbeddingBag(9, 8, mode="sum").eval()
    fast = torchweld.optimize(model)
    fast(torch.tensor([1, 2, 3]), torch.tensor([0, 1]))
    assert_same_error(fast, model, torch.tensor(indices), torch.tensor(offsets))


def test_gradients_are_eagers():
    model, indices = nn.EmbeddingBag(9, 8), torch.randint(9, (6, 4))
    with torch.enable_grad():
        found = [
            torch.autograd.grad(each(indices).square().sum(), model.weight)
            for each in (torchweld.optimize(model), model)
        ]
    torch.testing.assert_close(*found)

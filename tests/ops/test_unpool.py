import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
import torchweld.ipex as ipex
from tests.support.harness import thread_count
from torchweld import ops

RANKS = [1, 2, 3]


def ours(rank):
    return getattr(ops, f"max_unpool{rank}d")


def pooled(rank, *leading, dtype=torch.float32):
    torch.manual_seed(rank)
    values, indices = getattr(F, f"max_pool{rank}d")(torch.randn(*leading, *[7] * rank), 3, 2, 1, return_indices=True)
    return values.to(dtype), indices


def colliding(rank):
    """Values and indices, and the result that a loop gives."""
    torch.manual_seed(rank)
    x, indices = torch.randn(2, 3, *[4] * rank), torch.randint(0, 5, (2, 3, *[4] * rank))
    expected = torch.zeros(6, 8**rank)
    for plane, values, places in zip(expected, x.view(6, -1), indices.view(6, -1)):
        for value, place in zip(values, places):
            plane[place] = value
    return x, indices, expected.view(2, 3, *[8] * rank)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("leading", [(2, 3), (3,), (0, 3)], ids=str)
def test_value_and_gradient_are_torchs(rank, dtype, leading):
    x, indices = pooled(rank, *leading, dtype=dtype)
    results = []
    for unpool in (ours(rank), getattr(F, f"max_unpool{rank}d")):
        y = unpool(x.requires_grad_(), indices, 3, 2, 1, output_size=[8] * rank)
        weights = torch.arange(y.numel()).view(y.shape).remainder(7).to(dtype)
        results.append((y, *torch.autograd.grad(y, x, weights)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_last_of_repeated_indices_wins(rank, threads):
    x, indices, expected = colliding(rank)
    with thread_count(threads):
        assert torch.equal(ours(rank)(x, indices, 2), expected)


@pytest.mark.parametrize(("rank", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)], ids=str)
def test_channels_last_is_kept(rank, layout):
    x, indices, expected = colliding(rank)
    result = ours(rank)(x.contiguous(memory_format=layout), indices, 2)
    torch.testing.assert_close(result, expected.contiguous(memory_format=layout), check_stride=True)


@pytest.mark.parametrize("rank", RANKS)
def test_opcheck(rank):
    x, indices, _ = colliding(rank)
    outcome = torch.library.opcheck(torch.ops.torchweld.max_unpool, (x.requires_grad_(), indices, [8] * rank))
    assert set(outcome.values()) == {"SUCCESS"}


WAYS = {
    "eager": lambda module: module,
    "inference mode": lambda module: torch.inference_mode()(module),
    "optimize": torchweld.optimize,
    "our backend": lambda module: torch.compile(module, backend="torchweld"),
    "inductor": lambda module: torch.compile(module, backend="inductor"),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("device", ["cpu", ipex.DEVICE])
@pytest.mark.parametrize("rank", RANKS)
def test_stock_modules_take_this_path_in_deterministic_mode(way, device, rank, deterministic):
    torch.compiler.reset()
    x, indices, expected = colliding(rank)
    unpool = WAYS[way](getattr(nn, f"MaxUnpool{rank}d")(2).eval())
    assert torch.equal(unpool(x.to(device), indices.to(device)).cpu(), expected)
    for outside in (-1, math.prod(expected.shape[2:])):
        indices.view(-1)[1] = outside
        with pytest.raises(RuntimeError, match=f"index {outside} is outside its plane"):
            unpool(x.to(device), indices.to(device))


def test_outside_deterministic_mode_stock_is_untouched():
    x, indices, _ = colliding(2)
    assert type(F.max_unpool2d(x.requires_grad_(), indices, 2).grad_fn).__name__ == "MaxUnpool2DBackward0"


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"indices": torch.zeros(1, 1, 2, 2, dtype=torch.int32)}, RuntimeError, "int64 indices"),
        ({"indices": torch.zeros(1, 1, 2, 3, dtype=torch.int64)}, RuntimeError, "of the input's shape"),
        ({"input": torch.ones(2, 2)}, RuntimeError, "3 or 4 axes"),
        ({"kernel_size": (2, 2, 2)}, ValueError, "one kernel_size or 2"),
        ({"output_size": (9, 9)}, ValueError, "invalid output_size"),
    ],
)
def test_bad_arguments_name_their_cause(change, kind, message):
    good = {"input": torch.ones(1, 1, 2, 2), "indices": torch.zeros(1, 1, 2, 2, dtype=torch.int64), "kernel_size": 2}
    with pytest.raises(kind, match=message):
        ops.max_unpool2d(**good | change)

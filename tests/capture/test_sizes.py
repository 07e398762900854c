"""A trace made at one size is used only at the sizes where it is right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, assert_same_error, net
from tests.support import last_call


def _write_to_contiguous(x):
    y = x * 2
    y.t().contiguous().add_(1)
    return y


def _write_to_reshaped(x):
    y = x * 2
    y[:, :2].reshape(-1).add_(1)
    return y


def _write_to_rows(x):
    y = x * 2
    y[1:3] = 7
    y[:, -1] += 1
    return y


ONE_MATRIX = {
    "branch on one": lambda x: x + 1 if x.shape[0] == 1 else x - 1,
    "branch on more than one": lambda x: x + 1 if x.size(1) > 1 else x - 1,
    "branch on parity": lambda x: x + 1 if x.numel() % 2 else x - 1,
    "branch on equal sizes": lambda x: x + 1 if x.shape[0] == x.shape[1] else x - 1,
    "branch on contiguity": lambda x: x + 1 if x.t().is_contiguous() else x - 1,
    "branch on the type of a size": lambda x: x + 1 if isinstance(x.shape[0], int) else x - 1,
    "squeeze": lambda x: ((x + 1).squeeze(), (x * 2).squeeze(0), (x * 3).squeeze_()),
    "slices past the end": lambda x: (x[:3, :4] + 1, x[2:] + 1, x[-3:, 1:-1] + 1, x[:, ::2] + 1),
    "squeezed slice": lambda x: x[:, 1:3].squeeze(1) + 1,
    "select": lambda x: x[2] + x[-2],
    "broadcast with a slice": lambda x: x + x[:2],
    "broadcast with the transpose": lambda x: x + x.t(),
    "expand": lambda x: x.expand(3, -1) * 2,
    "split": lambda x: [part + 1 for part in (*x.split(2), *x.chunk(2, 1))],
    "loop over rows": lambda x: sum(row * at for at, row in enumerate(x)),
    "arithmetic on sizes": lambda x: (x * x.shape[1] ** -0.5 + (x.shape[0] - 3) // 2, x.shape, x.shape[0] / 2),
    "view of the transpose": lambda x: (x + 1).t().view(-1),
    "variance": lambda x: (x.var(0), x.mean(1), x.softmax(0)),
    "top two": lambda x: (x + 1).topk(2).values,
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[1] % 4)).view(x.shape[0], -1, 4).sum(-1),
    "reflect": lambda x: F.pad(x, (2, 2), mode="reflect") + 1,
    "roll and flip": lambda x: x.roll(2, 1).flip(0).tril(1),
    "pool": lambda x: (F.max_pool1d(x, 3, 2, ceil_mode=True), F.adaptive_avg_pool1d(x, 2)),
    "convolve": lambda x: F.conv1d(x, torch.ones(2, 3, 3), stride=2),
    "resize": lambda x: F.interpolate(x[None], scale_factor=1.5, mode="linear"),
    "write to contiguous": _write_to_contiguous,
    "write to reshaped": _write_to_reshaped,
    "write to rows": _write_to_rows,
}
SHAPES = [(3, 5), (1, 5), (3, 1), (1, 1), (2, 2), (4, 4), (3, 2), (0, 3), (3, 8)]


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[3::-1]], ids=["large first", "ones first"])
@pytest.mark.parametrize("name", ONE_MATRIX)
def test_every_size_gives_what_eager_gives(name, shapes):
    function = ONE_MATRIX[name]
    fast = torchweld.optimize(net(lambda self, x: function(x)))
    native_runs = 0
    for shape in shapes:
        x = torch.randn(shape)
        try:
            function(x)
        except (RuntimeError, IndexError):
            assert_same_error(fast, function, x)
        else:
            assert_same_call(fast, function, x)
            native_runs += last_call.native_runs(fast)
    assert native_runs


@pytest.mark.parametrize("first", range(4))
def test_broadcasts_between_arguments(first):
    fast = torchweld.optimize(net(lambda self, x, y: (x * y, x[:, None] @ y[..., None])))
    pairs = [(1, 1), (3, 3), (1, 3), (3, 1)]
    for left, right in pairs[first:] + pairs[:first]:
        assert_same_call(fast, fast.forward.__wrapped__, torch.randn(left, 4), torch.randn(right, 4))
        assert_kernels_ran(fast)
    assert_same_error(fast, fast.forward.__wrapped__, torch.randn(2, 4), torch.randn(3, 4))


@torch.no_grad()
def test_images_of_any_size_and_layout():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True), nn.Conv2d(8, 4, 1)
    ).eval()
    fast, large = torchweld.optimize(model), torch.randn(3, 3, 12, 14)
    last = large.contiguous(memory_format=torch.channels_last)
    expanded = large[:1, :1].expand(2, 3, -1, -1)
    for x in (
        large[:1],
        large,
        large[1:],
        large[..., 2:9, ::2],
        large[..., :1, :1],
        large.mT,
        last,
        last[:1],
        expanded,
    ):
        assert_same(fast(x), model(x))
    assert_kernels_ran(fast)


def test_scalars_and_repeated_arguments():
    model = net(lambda self, x, y: x * 2 - y)
    fast, x = torchweld.optimize(model), torch.randn(3)
    for args in ((x, x), (x, x + 1), (x, torch.tensor(2.0)), (x[0], x[1]), (x, 1), (x.long(), 1), (x.long(), 1.0)):
        assert_same(fast(*args), model(*args))
    assert_kernels_ran(fast)

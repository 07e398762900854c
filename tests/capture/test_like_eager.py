"""A trace means what eager means: its slices, aliases, strides and errors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.frontend.parity import (
    assert_kernels_ran,
    assert_only_kernels_ran,
    assert_same,
    assert_same_call,
    assert_same_error,
    both_entry_points,
    net,
    reasons,
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def each(**functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions.keys())


def model_of(function):
    return net(lambda self, *args: function(*args))


@each(
    last_few=lambda x: x[:, x.size(1) - 2 :] * 2,
    whole_frames=lambda x: x[:, : x.size(1) - x.size(1) % 4] * 2,
    centre=lambda x: x[:, (x.size(1) - 4) // 2 :][:, :4] * 2,
    stepped=lambda x: x[:, 3 - x.size(1) : x.size(0) - 1 : 2] * 2,
    selected=lambda x: x[:, x.size(1) - 2] * 2,
    unbound=lambda x: x.diagonal().unbind()[-1] * 2,
    narrowed=lambda x: x.narrow(1, x.size(1) - 2, 1) * 2,
)
def test_slices_with_bounds_from_sizes(function):
    model = model_of(function)
    fast = torchweld.optimize(model)
    for shape in ((2, 7), (3, 1), (9, 3), (3, 5), (9, 12)):
        assert_same_call(fast, model, torch.randn(shape))
    assert_kernels_ran(fast)


def test_a_very_long_axis_is_unbound_in_python():
    model = model_of(lambda x: x.unbind()[-1] * 2)
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.randn(2000, 2))
    assert any("pieces" in reason for reason in reasons(fast))


def test_an_index_that_a_later_size_lacks():
    model = model_of(lambda x: x[:, 3] * 2)
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.randn(2, 5))
    assert_same_error(fast, model, torch.randn(2, 3))


@pytest.mark.parametrize(
    "dropout", [nn.Dropout(0.1).eval(), nn.Dropout(0.0), nn.Dropout1d().eval(), nn.AlphaDropout().eval()], ids=str
)
def test_a_dropout_that_drops_nothing_returns_its_input(dropout):
    model = net(lambda self, x: (y := x * 2) + self.dropout(y).relu_())
    model.dropout = dropout
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.randn(4, 8))
    assert_only_kernels_ran(fast)


def writes_to_a_copy(x):
    y = (x * 2).t()
    y.contiguous().add_(1)
    return y + 1


def test_contiguous_is_an_alias_at_some_sizes():
    model = model_of(writes_to_a_copy)
    fast = torchweld.optimize(model)
    for shape in ((3, 4), (1, 4), (3, 1), (5, 4)):
        assert_same_call(fast, model, torch.randn(shape))
    assert_only_kernels_ran(fast)


def test_a_shuffle_that_moves_nothing_still_copies():
    model = model_of(lambda x: F.channel_shuffle(x, 2).add_(1) + x)
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.randn(3, 2, 4, 2))
    assert_kernels_ran(fast)


def test_a_view_of_another_dtype_shares_its_arguments_memory():
    fast, x = torchweld.optimize(model_of(lambda x: x.view(torch.int32))), torch.randn(4)
    assert [fast(x).data_ptr() for _ in range(2)] == [x.data_ptr()] * 2


def arguments_with_gaps():
    return torch.randn(3, 8)[:, :4], torch.randn(3, 8)[:, ::2], torch.randn(1, 4).expand(3, 4)


@both_entry_points
@each(contiguous=lambda x: (x.contiguous(), x + 1), reshape=lambda x: (x.reshape(-1), x + 1))
def test_a_copy_of_an_argument_with_gaps_has_its_own_memory(entry, function):
    fast = entry(model_of(function))
    for x in (torch.randn(3, 4), *arguments_with_gaps() * 2):
        actual, expected = fast(x), function(x)
        assert_same(actual, expected)
        assert (actual[0].data_ptr() == x.data_ptr()) == (expected[0].data_ptr() == x.data_ptr())


@each(
    by_order=lambda x: x + torch.ones(4, 3).t(),
    asked=lambda x: x * (2 if x.is_contiguous() else 3),
    measured=lambda x: x * x.stride(0),
)
def test_answers_that_depend_on_gaps(function):
    fast = torchweld.optimize(model_of(function))
    for x in (torch.randn(3, 4), *arguments_with_gaps()):
        assert_same(fast(x), function(x))
    assert any("gaps" in reason for reason in reasons(fast))


def test_gaps_that_change_nothing_run_on_kernels():
    fast = torchweld.optimize(model_of(lambda x: x.contiguous().tanh()))
    for x in arguments_with_gaps():
        assert_same(fast(x), x.contiguous().tanh())
    assert_only_kernels_ran(fast)


def test_an_offset_in_the_storage():
    fast = torchweld.optimize(model_of(lambda x: x + x.storage_offset()))
    for x in torch.randn(2, 4):
        assert_same(fast(x), x + x.storage_offset())


@each(
    copysign=torch.copysign,
    floor_divide=torch.floor_divide,
    logsigmoid=lambda a, b: F.logsigmoid(a),
    max_pool1d=lambda a, b: F.max_pool1d(a, 2).view(-1),
)
def test_strides_of_results_from_transposed_arguments(function):
    model = model_of(function)
    fast, plain, transposed = torchweld.optimize(model), torch.randn(2, 4, 7), torch.randn(2, 7, 4).mT
    assert_same_call(fast, model, transposed, plain)
    assert_same_call(fast, model, plain, transposed)
    assert_kernels_ran(fast)


def test_axes_with_one_stride_are_ordered_by_size():
    model = model_of(lambda x: (x.unfold(1, 3, 1) + x.unfold(1, 3, 1))[1:])
    fast = torchweld.optimize(model)
    for width in (9, 4, 5, 12):
        assert_same_call(fast, model, torch.randn(3, width))
    assert_only_kernels_ran(fast)


@each(
    dense=lambda x: (x * 2).mT.reshape(-1, x.size(1)),
    diagonal=lambda x: (y := (x * 2).diagonal(0, 0, 2)).mT.reshape(y.shape),
)
@pytest.mark.parametrize("batches", [(2, 1, 3), (1, 2, 1)], ids=str)
def test_a_reshape_that_is_a_view_at_some_sizes(function, batches):
    model = model_of(function)
    fast = torchweld.optimize(model)
    for batch in batches:
        assert_same_call(fast, model, torch.randn(batch, 3, 4))
    assert_only_kernels_ran(fast)


def test_strides_learnt_at_a_size_of_one_serve_no_other_size():
    model = model_of(lambda x: (x * 2).mT.reshape(-1, x.size(1)).tanh())
    fast = torchweld.optimize(model)
    for batch in (1, 2, 1):
        assert_same_call(fast, model, torch.randn(batch, 3, 4))
    assert_only_kernels_ran(fast)


@torch.library.custom_op("torchweld_tests::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


by_columns.register_fake(torch.empty_like)


@each(whole=lambda x: by_columns(x) * 2, viewed=lambda x: (by_columns(x) * 2)[1:])
def test_strides_that_fake_tensors_guess_wrongly(function):
    model = model_of(function)
    fast = torchweld.optimize(model)
    for shape in ((3, 4), (5, 6)):
        assert_same_call(fast, model, torch.randn(shape))


@both_entry_points
def test_arguments_that_overlap_through_numpy(entry):
    fast = entry(model_of(lambda a, b: a.add_(10) * b))
    fast(torch.ones(6), torch.ones(6))
    array = torch.arange(8.0).numpy()
    result = fast(torch.from_numpy(array[:6]), torch.from_numpy(array[2:]))
    assert result.tolist() == [120, 143, 168, 195, 84, 105]


@each(
    shifted=lambda x: (y := x * 2)[:, 1:].add_(y[:, :-1]),
    at_some_sizes=lambda x: (y := x * 2)[:, -3:].add_(y[:, :3]),
    windows=lambda x: (x * 2).unfold(1, 2, 1).add_(1).sum(),
)
def test_writes_that_meet_their_operands(function):
    model = model_of(function)
    fast = torchweld.optimize(model)
    for width in (6, 4):
        assert_same_call(fast, model, torch.randn(3, width))
    assert any("overlaps" in reason for reason in reasons(fast))


@each(
    whole=lambda x: torch.add(x.cumsum(1), 1, out=(x.T * 2).contiguous().T).uniform_(),
    part=lambda x: torch.rand_like(torch.add(x[1:].cumsum(1), 1, out=(x.T * 2).contiguous().T[1:])),
)
def test_a_draw_goes_by_the_layout_of_what_was_written_to(function):
    model, x = model_of(function), torch.randn(7, 3)
    fast = torchweld.optimize(model)
    for seed in range(2):
        drawn = [(torch.manual_seed(seed), each(x))[1] for each in (fast, model)]
        assert torch.equal(*drawn)
    assert_kernels_ran(fast)


@each(
    columns=lambda x: (y := x * 2)[:, 2].add_(y[:, 0]),
    rows=lambda x: (y := x * 2)[1].copy_(y[0]),
    interleaved=lambda x: (y := x * 2)[:, ::2].mul_(y[:, 1::2]),
)
def test_writes_beside_their_operands(function):
    model = model_of(function)
    fast = torchweld.optimize(model)
    for shape in ((3, 4), (5, 6)):
        assert_same_call(fast, model, torch.randn(shape))
    assert_only_kernels_ran(fast)


RISKY = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "loss": lambda x, i: F.cross_entropy(x[:2], i),
    "scatter": lambda x, i: x.index_fill(0, i, 0),
    "division": lambda x, i: 7 // (i - 9),
    "cholesky": lambda x, i: torch.linalg.cholesky(torch.eye(2) * (5 - i)),
}


@each(**RISKY)
def test_an_unused_result_raises(function):
    model = model_of(lambda x, i: (function(x, i), x * 2)[1])
    fast, x = torchweld.optimize(model), torch.randn(4, 4)
    assert_same_call(fast, model, x, torch.tensor([1, 2]))
    assert_kernels_ran(fast)
    assert_same_error(fast, model, x, torch.tensor([1, 9]))


@each(**RISKY)
def test_an_error_reaches_the_models_own_handler(function):
    def forward(self, x, i):
        noise = torch.rand(())
        try:
            return function(x, i) + noise
        except (IndexError, RuntimeError):
            return x.sum() + noise

    model = net(forward)
    fast, x = torchweld.optimize(model), torch.randn(4, 4)
    for index in (2, 9, 3):
        answers = []
        for run in (fast, model):
            torch.manual_seed(index)
            answers.append(run(x, torch.tensor([1, index])))
        assert_same(*answers)
    assert_kernels_ran(fast)


@both_entry_points
def test_results_that_are_views_in_training(entry):
    def train(model):
        seen = []
        for _ in range(3):
            model.zero_grad()
            y, row, repeated = model(torch.ones(2, 4))
            row.mul_(3)
            (y.square().sum() + repeated.sum()).backward()
            seen.append([y.detach(), y.data_ptr() == repeated.data_ptr(), *(p.grad for p in model.parameters())])
        return seen

    model = net(lambda self, x: (y := self.fc(x), y[1], y.expand(3, -1, -1)), fc=nn.Linear(4, 4))
    fast = entry(model)
    with torch.enable_grad():
        assert_same(train(fast), train(model))
    assert_kernels_ran(fast)

"""A write to a part of a tensor costs that part, and leaves what eager leaves."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import torchweld
from tests.frontend.parity import (
    assert_kernels_ran,
    assert_only_kernels_ran,
    assert_same,
    assert_same_call,
    assert_same_error,
    both_entry_points,
    net,
)
from torchweld._backends.planner import Planner
from torchweld._plan.plan import Plan

ROWS, WIDTH = 2048, 16
BUFFER_BYTES = ROWS * WIDTH * 4


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def copies(monkeypatch):
    """The bytes of each copy that is planned."""
    planned, plan_copy = [], Planner.copy

    def counted(planner, source, *rest):
        planned.append(int(source.numel) * source.dtype.itemsize)
        return plan_copy(planner, source, *rest)

    monkeypatch.setattr(Planner, "copy", counted)
    return planned


def allocated_bytes(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def with_buffer(lines, **parts):
    """A model that runs these lines on its buffer `b`, with two rows `x` and their positions `at`."""
    *steps, result = lines.split("; ")
    source = "\n    ".join(["def forward(self, x, at):", "b, x = self.b, x.tanh()", *steps, f"return {result}"])
    names = {"torch": torch, "attend": scaled_dot_product_attention}
    exec(source, names)
    return net(names["forward"], **{"b": torch.randn(ROWS, WIDTH), **parts})


def rows_and_positions():
    return torch.randn(2, WIDTH), torch.randperm(ROWS // 4)[:2]


def assert_same_history(fast, eager, calls=3, arguments=rows_and_positions):
    for _ in range(calls):
        assert_same_call(fast, eager, *arguments())
        assert_same(fast.state_dict(), eager.state_dict())
    assert_kernels_ran(fast)


SMALL_WRITES = [
    "b[3] = x[0]; x",
    "b[5:7] += x; b[:, 2][:4].mul_(2); b[9].zero_(); x",
    "b.t()[:, 7].copy_(x[1]); b[6:8] + x",
    "b[1:9] = b[:8].clone(); x",
    "old = b[3].clone(); b[3] = x[0]; old + b[3], old",
    "old = b[3].expand(64, -1).clone(); b[3] = x[0]; old * b[3]",
    "total = (b * x[0]).sum(0); b[3] = x[0]; total + b[3]",
    "b[3] = x[0]; b.sum(0)",
    "b[at] = x; x",
    "old = b[at]; b[at] = x; old - b[at]",
    "b[at, 3] += x[:, 0]; x",
    "b.index_put_((at,), x, accumulate=True); b[:2] * 2",
    "b.index_copy_(0, at, x); b[0] = x[0]; b.index_add_(0, at, x, alpha=2); b.index_fill_(0, at + 1, 0.5); x",
    "b.scatter_(0, at[:, None].expand(-1, 16), x); b.scatter_add_(0, at[None] + 1, x); b.amax(0)",
    "b.view(4, -1, 16)[2].index_copy_(0, at, x); b.view(-1).index_fill_(0, at, 3); x",
    "k = b.view(2, 1, 1, -1, 16)[1]; k.index_copy_(2, at, x[None, None]); attend(x[None, None], k, k)",
]


@pytest.mark.parametrize("lines", SMALL_WRITES)
def test_a_small_write_to_a_buffer_copies_little(lines, copies):
    eager = with_buffer(lines)
    fast = torchweld.optimize(copy.deepcopy(eager))
    assert_same_history(fast, eager)
    arguments = rows_and_positions()
    assert allocated_bytes(lambda: fast(*arguments)) + sum(copies) < BUFFER_BYTES / 8
    assert_kernels_ran(fast)


@pytest.mark.parametrize(
    "lines",
    [
        "old = b.clone(); b[3] = x[0]; old, b.clone(), b, b[3]",
        "b[3] = x[0]; between = b.clone(); b[4] = x[1]; between",
        "b[3] = x[0]; other = b.clone(); other[4] = x[1]; other",
        "b[3] = x[0]; other = b.clone(); other[at] = x; b[5] = x[0]; other",
        "b[3] = x[0]; between = b.clone(); b.zero_(); between",
        "b[3] = x[0]; b.index_copy(0, at, x)",
        "b[8:] = b[:-8].index_copy(0, at, x); x",
        "other = b.clone(); other[3] = x[0]; other",
        "b[3] = x[0]; bits = b.clone().view(torch.int32); b[4] = x[1]; bits >> 23",
        "b[3] = x[0]; self.c.copy_(b); x",
        "b[3] = x[0]; first = b.t().reshape(-1) * 2; b[4] = x[1]; first + b.t().reshape(-1)",
    ],
)
def test_other_values_of_the_buffer_stay_apart(lines):
    eager = with_buffer(lines, c=torch.zeros(ROWS, WIDTH))
    assert_same_history(torchweld.optimize(copy.deepcopy(eager)), eager)


@both_entry_points
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_write_to_an_argument_copies_little(entry, dtype, copies):
    def forward(self, store, x, at):
        store[:, 3] = x.float().tanh()
        return store.index_copy_(1, at, store[:, :2] * 2)[:, 0] + 1

    def arguments():
        return torch.randn(WIDTH, ROWS, dtype=dtype), torch.randn(WIDTH, dtype=dtype), torch.randperm(9)[:2]

    eager = net(forward)
    fast, given = entry(eager), arguments()
    assert_same_history(fast, eager, arguments=arguments)
    assert allocated_bytes(lambda: fast(*given)) + sum(copies) < BUFFER_BYTES / 8
    assert_kernels_ran(fast)


def test_a_loaded_model_writes_in_place(tmp_path, copies):
    eager = with_buffer("b[3] = x[0]; b[8:].index_copy_(0, at, x); b.sum(0)")
    fast = torchweld.optimize(copy.deepcopy(eager))
    assert_same_history(fast, eager)
    torchweld.save(fast, tmp_path / "model.weld")
    loaded = torchweld.load(tmp_path / "model.weld")
    for _ in range(3):
        assert_same_call(loaded, eager, *rows_and_positions())
    arguments = rows_and_positions()
    assert allocated_bytes(lambda: loaded(*arguments)) + sum(copies) < BUFFER_BYTES / 8
    assert_kernels_ran(loaded)


@pytest.mark.parametrize(
    "lines",
    [
        "b[3] += x[0]; b[at % 7] += x; b.scatter_add_(0, at[None] % 5, x); b[at] * 2",
        "b[:1024] += 1; b[1024:] += 2; b[at] * 2",
        "b[3] += x[0]; b.index_add_(0, at, x); x",
        "self.n[0] += 1; b.index_add_(0, self.n, x); self.n[1] += 1; b[at] * 2",
    ],
)
def test_a_call_that_is_given_up_writes_once_in_eager(lines):
    eager = with_buffer(lines, n=torch.tensor([0, 9]))
    fast = torchweld.optimize(copy.deepcopy(eager))
    assert_same_history(fast, eager)
    versions = fast.b._version, eager.b._version
    assert_same_error(fast, eager, torch.randn(2, WIDTH), torch.tensor([1, ROWS]))
    assert_same(fast.state_dict(), eager.state_dict())
    assert fast.b._version - versions[0] == eager.b._version - versions[1]


def test_a_plan_that_runs_twice_writes_once(monkeypatch):
    fast = torchweld.optimize(with_buffer("b[3] += 1; b[at] += 1; x + torch.rand(16)", b=torch.zeros(ROWS, WIDTH)))
    arguments, run, runs = (torch.randn(2, WIDTH), torch.tensor([5, 6])), Plan.run, []
    fast(*arguments)

    def run_while_another_draws(plan, values):
        runs.append(torch.rand(1))
        return run(plan, values)

    monkeypatch.setattr(Plan, "run", run_while_another_draws)
    fast(*arguments)
    assert len(runs) == 2
    assert fast.b[:8, 0].tolist() == [0, 0, 0, 2, 0, 2, 2, 0]


def test_autograd_notices_the_write():
    fast = torchweld.optimize(with_buffer("b[3] = x[0]; x"))
    for _ in range(2):
        with torch.enable_grad():
            loss = (torch.ones(WIDTH, requires_grad=True) * fast.b).sum()
        fast(*rows_and_positions())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert_only_kernels_ran(fast)


def test_a_buffer_with_gaps_is_written_in_eager():
    eager = with_buffer("b[3] = x[0]; b * 2")
    model = with_buffer("b[3] = x[0]; b * 2", b=eager.b.repeat(1, 64)[:, :WIDTH])
    fast = torchweld.optimize(model)
    for _ in range(2):
        assert_same_call(fast, eager, *rows_and_positions())


def test_the_bits_of_a_clone_are_not_the_inputs():
    fast, x = torchweld.optimize(net(lambda self, x: x.clone().view(torch.int32))), torch.ones(3, 4)
    for _ in range(2):
        fast(x).zero_()
    assert x.all()
    assert_kernels_ran(fast)


def recurrence(self, x):
    out, h = x.new_zeros(len(x[0]), 24, 8), x.new_zeros(len(x[0]), 8)
    for step in range(24):
        h = torch.tanh(self.cell(h) + x[step] + out[:, step - 1])
        out[:, step] = h
    return out


def test_a_loop_fills_one_result(copies):
    eager = net(recurrence, cell=nn.Linear(8, 8))
    fast = torchweld.optimize(eager)
    assert_same_history(fast, eager, arguments=lambda: [torch.randn(24, 3, 8)])
    assert_only_kernels_ran(fast)
    assert sum(copies) <= 24 * (3 + 1) * 8 * 4  # its zeros, also in the plan for a batch of one


def test_training_through_writes():
    def forward(self, x):
        out = x.new_zeros(4, 3, 8)
        for step in range(4):
            out[step] = torch.tanh(self.cell(x[step] + out[step - 1] + self.seen[step]))
            self.seen[step] = out[step].detach().mean(0)
        return out

    eager = net(forward, cell=nn.Linear(8, 8), seen=torch.zeros(9, 8)).train()
    fast = torchweld.optimize(copy.deepcopy(eager))
    with torch.enable_grad():
        for _ in range(4):
            x = torch.randn(4, 3, 8)
            for model in (fast, eager):
                model(x).square().sum().backward()
            assert_same((fast.cell.weight.grad, fast.seen), (eager.cell.weight.grad, eager.seen))
    assert_only_kernels_ran(fast)


def random_lines(rng):
    """Reads and writes of two buffers and of tensors of the call's own, all of 6 x 6."""
    wholes, rows, lines = ["b", "self.c", "x"], ["x[0].clone()"], []

    def row():
        return rng.choice(["{}[{}]", "{}[:, {}]", "{}.view(-1)[{}::6]"]).format(rng.choice(wholes), rng.randrange(6))

    for number in range(rng.randrange(3, 12)):
        whole, other, value, name = rng.choice(wholes), rng.choice(wholes), rng.choice(rows), f"v{number}"
        choice = rng.choice(
            [
                *[f"{row()} = {value}", f"{row()} += {value}", f"{row()} = {row()}.clone()"] * 2,
                *[f"{whole}[at] = {value}", f"{whole}[1:].index_add_(0, at, {other}[:2].clone())"],
                *[f"{whole}.t().index_fill_(0, at, 2)", f"{whole}.copy_({other}.clone())", f"{whole}.mul_(0.5)"],
                *[f"rows: {row()}.clone()", f"rows: {row()} * {value}", f"rows: {whole}.sum(0) + {value}"],
                *[f"rows: {whole}[at][0]", f"wholes: {whole}.clone()", f"wholes: {whole} + {value}"],
                *[f"wholes: {whole} @ {other} / 6", f"wholes: {whole}.index_copy(1, at, {other}[:, :2])"],
            ]
        )
        kind, _, expression = choice.rpartition(": ")
        lines.append(f"{name} = {expression}" if kind else expression)
        {"rows": rows, "wholes": wholes}.get(kind, []).append(name)
    results = [name for name in (*wholes, *rows) if rng.random() < 0.5]
    return "; ".join([*lines, ", ".join([f"{rng.choice(wholes)} + {rng.choice(rows)}", *results])])


@pytest.mark.parametrize("seed", range(12))
def test_random_reads_and_writes(seed):
    eager = with_buffer(random_lines(random.Random(seed)), b=torch.randn(6, 6), c=torch.randn(6, 6))
    fast = torchweld.optimize(copy.deepcopy(eager))
    assert_same_history(fast, eager, arguments=lambda: (torch.randn(6, 6), torch.randperm(5)[:2]))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.bias[1:3].add_(1),
        lambda layer: layer.weight.t().neg_(),
    ],
)
@torch.no_grad()
def test_a_write_through_a_view_of_a_parameter(write):
    model = net(lambda self, x: (write(self.layer), self.layer(x))[1], layer=nn.Linear(4, 4))
    fast = torchweld.optimize(copy.deepcopy(model))
    for _ in range(3):
        assert_same_call(fast, model, torch.randn(2, 4))
    assert_kernels_ran(fast)

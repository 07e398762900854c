"""However a model is called, its captures come to an end, and a state that was seen before needs none."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import torchweld
from tests.frontend.parity import (
    assert_kernels_ran,
    assert_only_kernels_ran,
    assert_same,
    assert_same_call,
    both_entry_points,
    net,
    reasons,
    traces,
    with_torch_compile,
)
from tests.support import last_call
from torchweld._frontend import budget, compiled

X = torch.linspace(-1, 1, 8).view(2, 4)
TINY = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(autouse=True)
def seeded_and_logged(caplog):
    torch.manual_seed(0)
    caplog.set_level("INFO", "torchweld")


@pytest.fixture
def small_budget(monkeypatch):
    """Four captures in a row, and one more for eight calls."""
    monkeypatch.setattr(budget, "_MOST_CREDIT", 8.0)
    monkeypatch.setattr(budget, "_CALLS_PER_CAPTURE", 8)


def captures(fast):
    return torchweld.explain(fast).captures


def fixed_to_its_batch():
    return net(lambda m, x: x * int(x.shape[0]))


@both_entry_points
@torch.no_grad()
def test_len_of_a_tensor_fixes_no_size(entry):
    model = net(lambda m, x: m.fc(x.view(len(x), -1)) / len(x) + len(m.fc._parameters), fc=nn.Linear(12, 4))
    fast = entry(model)
    before = captures(fast)
    for batch in range(1, 41):
        assert_same_call(fast, model, torch.randn(batch, 3, 4))
    assert captures(fast) - before <= 2
    assert_only_kernels_ran(fast)
    assert "len" not in globals()


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: x * {2: 5.0, 3: 7.0}.get(len(x), 1.0),
        lambda m, x: sum(x[at] * at for at in range(len(x))),
        lambda m, x: x + len(str(len(x) * 4)),
        lambda m, x: x + (1 if len(x) > 2 else 2),
        lambda m, x: x + (1 if type(len(x)) is int else 2),
    ],
)
@torch.no_grad()
def test_len_used_as_a_plain_int(use):
    model = net(use)
    fast = torchweld.optimize(model)
    for batch in (2, 3, 4, 2):
        assert_same_call(fast, model, torch.randn(batch, 4))


@torch.no_grad()
def test_sizes_that_each_need_a_capture():
    model = fixed_to_its_batch()
    fast, counts = torchweld.optimize(model), []
    for _ in range(3):
        for batch in range(1, 41):
            assert_same_call(fast, model, torch.randn(batch, 4))
        counts.append(captures(fast))
    assert counts == [16, 16, 16]
    assert reasons(fast) == [f"forward: {budget.OVER_BUDGET}"]
    fast(torch.randn(5, 4))
    assert_kernels_ran(fast)


@torch.no_grad()
def test_calls_that_come_to_rest_are_captured_after_all(small_budget):
    fast = torchweld.optimize(fixed_to_its_batch())
    for batch in range(1, 7):
        fast(torch.ones(batch, 4))
    assert not last_call.native_runs(fast)
    for _ in range(8):
        assert_same(fast(torch.ones(9, 4)), torch.full((9, 4), 9.0))
    assert_kernels_ran(fast)


@torch.no_grad()
def test_sizes_that_never_repeat_are_captured_ever_more_seldom(small_budget):
    fast = torchweld.optimize(fixed_to_its_batch())
    for batch in range(1, 130):
        fast(torch.ones(batch, 4))
    assert captures(fast) == 4 + 4  # after 8, 16, 32 and 64 refusals


@torch.no_grad()
def test_captures_that_pay_go_on_until_there_is_no_room(small_budget, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_TRACES", 10)
    fast = torchweld.optimize(fixed_to_its_batch())
    for batch in range(1, 13):
        for _ in range(10):
            fast(torch.ones(batch, 4))
        assert bool(last_call.native_runs(fast)) == (batch <= 10)


@torch.no_grad()
def test_warmup_captures_every_size_that_it_is_given(small_budget):
    fast, examples = torchweld.optimize(fixed_to_its_batch()), [torch.ones(batch, 4) for batch in range(1, 11)]
    torchweld.warmup(fast, examples, strict=True)
    for x in examples:
        assert_same(fast(x), x * len(x))
    with pytest.raises(torchweld.StrictError, match="needs a new capture"):
        fast(torch.ones(11, 4))


@both_entry_points
@torch.no_grad()
def test_a_parameter_that_is_replaced_before_every_call(entry, small_budget, caplog):
    fast = entry(model := net(lambda m, x: x * m.scale, scale=nn.Parameter(torch.ones(4))))
    owner = model if entry is with_torch_compile else fast
    for step in range(60):
        owner.scale = nn.Parameter(torch.full((4,), float(step)))
        assert_same(fast(X), X * step)
    assert traces(caplog) <= 20
    assert any("weights keep being replaced" in reason for reason in reasons(fast))


def test_a_backward_pass_that_fixes_its_sizes(monkeypatch):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * int(gradient.shape[0]))

    monkeypatch.setattr(budget, "_SPARE_STEPS", 2)
    fast = torchweld.optimize(net(lambda m, x: Scaled.apply(x + 1)))
    for batch in range(2, 10):
        x = torch.ones(batch, 4, requires_grad=True)
        fast(x).sum().backward()
        assert_same(x.grad, torch.full((batch, 4), float(batch)))
    assert captures(fast) <= 4


class Detector(nn.Module):
    """As in RetinaNet, how many boxes pass the threshold depends on the image."""

    def __init__(self):
        super().__init__()
        self.head, self.refine = nn.Conv2d(3, 5, 3, padding=1), nn.Linear(4, 4)

    def forward(self, images):
        found = []
        for rows in self.head(images).flatten(2).mT:
            kept = rows[rows[:, 0] > 0]
            scores, order = kept[:, 0].topk(min(len(kept), 30))
            found.append((self.refine(kept[order, 1:]).sigmoid(), scores))
        return found


@both_entry_points
@torch.no_grad()
def test_a_detector_whose_sizes_depend_on_the_data(entry, caplog):
    model = Detector().eval()
    fast, counts = entry(model), set()
    for step in range(60):
        if step == 30:
            caplog.clear()
        images = torch.randn(1, 3, 5 + step % 4, 6 + step % 3)
        assert_same_call(fast, model, images)
        counts.add(len(model(images)[0][1]))
    assert len(counts) > 10 and traces(caplog) == 0
    if entry is torchweld.optimize:  # Dynamo skips a whole frame that has a graph break in a loop
        assert_kernels_ran(fast)


@both_entry_points
@torch.no_grad()
def test_a_weight_from_a_chain_that_reuses_its_result(entry):
    def forward(m, x):
        w = m.w
        for _ in range(48):  # work that doubled at each step would never end
            w = 1.5 * w - 0.5 * w @ w.T @ w
        return x @ w

    model = net(forward, w=nn.Parameter(torch.eye(4) + torch.randn(4, 4) / 10))
    fast = entry(model)
    assert_same_call(fast, model, X)
    assert_only_kernels_ran(fast)


@both_entry_points
def test_switches_between_training_and_evaluation(entry, caplog):
    fast = entry(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.SGD(fast.parameters(), 0.1)
    for epoch in range(7):
        if epoch == (2 if entry is torchweld.optimize else 4):  # Dynamo's graphs do not tell their module's mode
            caplog.clear()
        fast.train()(X).square().sum().backward()
        optimizer.step()
        with torch.no_grad():
            fast.eval()(X)
        assert_kernels_ran(fast)
    assert traces(caplog) == 0


@torch.no_grad()
def test_switches_leave_the_guard_as_quick_as_it_was():
    fast = torchweld.optimize(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)))
    for training in (False, True) * 4 + (False,):
        fast.train(training)(X)
    for _ in range(40):
        fast(X)
    (entry,) = fast.forward.captures.current()
    assert not entry.guard._quick.has_restless


@both_entry_points
@torch.no_grad()
def test_going_back_to_an_adapter(entry, caplog):
    names = ["a", "b", "c", "d", "e"] if entry is torchweld.optimize else ["a", "b"]
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), config, "a")
    for name in names[1:]:
        model.add_adapter(name, copy.deepcopy(config))
    fast = entry(copy.deepcopy(model.eval()))
    for name in names * 3:
        model.set_adapter(name), fast.set_adapter(name)
        assert_same_call(fast, model, X)
        assert_kernels_ran(fast)
    assert traces(caplog) == len(names)


@torch.no_grad()
def test_an_equal_list_is_watched_in_place_of_the_old():
    fast = torchweld.optimize(net(lambda m, x: x * m.a[0] + m.b[0], a=[2], b=[2]))
    fast(X)
    first = fast.a
    for lists in (([2], fast.b), (fast.a, first), (fast.a, [2]), ([2], [2])):
        fast.a, fast.b = lists
        assert_same(fast(X), X * 2 + 2)
    fast.b = first
    fast(X)
    fast.b = [2]
    fast(X)
    count = captures(fast)
    fast.a[0] = 3
    assert_same(fast(X), X * 3 + 2)
    fast.a, fast.b = [2], [2.5]
    assert_same(fast(X), X * 2 + 2.5)
    fast.a, fast.b = [3], [2]
    assert_same(fast(X), X * 3 + 2)
    assert captures(fast) == count + 2


@torch.no_grad()
def test_equal_lists_must_be_shared_as_before():
    fast = torchweld.optimize(net(lambda m, x: x + (m.a is m.b[0]), a=[1], b=([1],)))
    for a, is_shared in (([1], False), (fast.b[0], True), ([1], False), (fast.b[0], True)):
        fast.a = a
        assert_same(fast(X), X + is_shared)
    assert captures(fast) == 2


@torch.no_grad()
def test_an_earlier_capture_lets_go_of_outdated_weights():
    fast = torchweld.optimize(net(lambda m, x: m.fc(x) * m.scale, fc=nn.Linear(4, 4), scale=1.0))
    fast(X)
    packed = weakref.ref(fast.forward.compiled()[0].latest.executable)
    fast.fc.weight.mul_(2)
    fast.scale = 2.0
    fast(X)
    gc.collect()
    assert packed() is None
    fast.scale = 1.0
    assert_same(fast(X), nn.functional.linear(X, fast.fc.weight, fast.fc.bias))
    assert captures(fast) == 2


def _under_autocast(fast):
    with torch.autocast("cpu"):
        fast(X)


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda m: (setattr(m, "scale", 3.0), m(X)), "self.scale has changed from 2.0 to 3.0"),
        (lambda m: (m.sizes.append(5), m(X)), "self.sizes has changed from [4] to [4, 5]"),
        (lambda m: (m.table.update(bias=1), m(X)), "self.table['bias'] has changed from 0 to 1"),
        (lambda m: (m.table.update(note="n" * 99), m(X)), "self.table['note'] has changed"),
        (lambda m: m(X, shift=0.5), "argument shift has changed from nothing to 0.5"),
        (lambda m: m(X.double()), "the dtype of input 0 has changed from torch.float32 to torch.float64"),
        (lambda m: m(X[0]), "the rank of input 0 has changed from 2 to 1"),
        (_under_autocast, "autocast has changed from off to torch.bfloat16"),
    ],
)
@torch.no_grad()
def test_the_log_names_the_value_that_changed(change, cause, caplog):
    def forward(m, x, shift=0):
        return x * m.scale + sum(m.sizes) + m.table["bias"] + shift

    fast = torchweld.optimize(net(forward, scale=2.0, sizes=[4], table={"bias": 0}))
    fast(X)
    change(fast)
    assert caplog.messages[-1] == f"tracing Net: {cause}"


@torch.no_grad()
def test_the_log_names_what_changed_under_dynamo(caplog):
    model = net(lambda m, x: x * m.scale, scale=2.0)
    fast = with_torch_compile(model)
    for model.scale in (2.0, 3.0, 4.0):
        fast(X)
    assert "scale == 2.0" in caplog.messages[1]
    assert "scale has changed from 3.0 to 4.0" in caplog.messages[2]


def _bert():
    return transformers.BertModel(transformers.BertConfig(**TINY)).eval(), torch.arange(6).view(2, 3)


def _branching_on_values():
    return net(lambda m, x: m.fc(x) if m.fc(x).sum() > 0 else -m.fc(x), fc=nn.Linear(4, 4)), X.clone()


def _training():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), X.clone()


def _use(fast, x):
    """Gives weak references to all that was made."""
    before = weakref.WeakSet(each for each in gc.get_objects() if type(each) is compiled.Compiled)
    for _ in range(2):
        with torch.set_grad_enabled(fast.training):
            result = fast(x)
        if fast.training:
            result.sum().backward()
    made = [each for each in gc.get_objects() if type(each) is compiled.Compiled and each not in before]
    assert made
    return list(map(weakref.ref, made))


@both_entry_points
@pytest.mark.parametrize("build", [_bert, _branching_on_values, _training])
def test_a_deleted_model_is_freed(entry, build):
    model, x = build()
    fast = entry(model)
    held = _use(fast, x) + list(map(weakref.ref, (x, *fast.modules(), *fast.parameters(), *fast.buffers())))
    del model, fast, x
    gc.collect()
    gc.collect()  # of what the weights' finalizers have dropped
    assert [type(each()) for each in held if each() is not None] == []


def test_the_original_does_not_keep_dynamos_graphs_alive():
    model, x = _branching_on_values()
    fast = torchweld.optimize(model)
    held = [*_use(fast, x), weakref.ref(fast)]
    del fast
    gc.collect()
    assert [type(each()) for each in held if each() is not None] == []


@torch.no_grad()
def test_an_argument_that_is_broadcast_over_the_batch():
    model = net(lambda m, x, y: x + y)
    fast = torchweld.optimize(model)
    for length in range(2, 12):
        assert_same_call(fast, model, torch.randn(2 + length % 3, length, 4), torch.randn(1, length, 4))
    assert captures(fast) == 1
    assert_only_kernels_ran(fast)

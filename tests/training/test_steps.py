"""Training steps give eager's results, gradients and buffers, and run on generated kernels."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchweld
from tests.frontend.parity import assert_same, both_entry_points, net, reasons


def _outcomes(model, batches, loss_of, optimizer):
    seen = []
    for index, batch in enumerate(batches):
        torch.manual_seed(index)
        batch = batch.clone().requires_grad_(batch.is_floating_point())
        loss = loss_of(model, batch)
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        seen.append(copy.deepcopy((loss.detach(), batch.grad, gradients, list(model.buffers()))))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def _squares(model, batch):
    return (model(batch) - 1).square().mean()


def assert_trains_alike(model, batches, loss_of=_squares, entry=torchweld.optimize, allowed=(), optimizer=None):
    """`allowed` are the only operators or reasons that may be left to ATen, or None if any may."""
    optimizer = optimizer or (lambda parameters: torch.optim.SGD(parameters, 0.05, 0.9))
    eager, fast = copy.deepcopy(model), entry(model)
    expected, actual = (_outcomes(each, batches, loss_of, optimizer(each.parameters())) for each in (eager, fast))
    for (*got, gradients, buffers), (*wanted, true_gradients, true_buffers) in zip(actual, expected):
        assert_same((got, buffers), (wanted, true_buffers))
        assert [each is None for each in gradients] == [each is None for each in true_gradients]
        assert_same(*(torch.cat([g.flatten() for g in each if g is not None]) for each in (gradients, true_gradients)))
    if allowed is not None:
        assert [reason for reason in reasons(fast) if not any(each in reason for each in allowed)] == []
        assert any("hand over" in step.operators for step in torchweld.explain(fast).steps)
    return fast


def _batches(*shape, sizes=(4, 4, 3)):
    return [torch.randn(size, *shape) for size in sizes]


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu_()


def _convolutional():
    torch.manual_seed(0)
    block = Residual(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32))
    stem = nn.Conv2d(3, 32, 5, 2, 2), nn.BatchNorm2d(32), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.Conv2d(32, 8, 1, 2), nn.Dropout2d(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    return nn.Sequential(*stem, block, *head)


def _perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 20), nn.BatchNorm1d(20), nn.GELU(), nn.Dropout(0.3), nn.Linear(20, 3))


@both_entry_points
@pytest.mark.parametrize("training", [True, False])
def test_a_convolutional_net(entry, training):
    assert_trains_alike(_convolutional().train(training), _batches(3, 40, 36), entry=entry)


@pytest.mark.parametrize(("dropout", "pooled"), [(0.1, False), (0.0, True)])
def test_a_transformer(dropout, pooled):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    chances = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes, **chances)).train()

    def loss_of(model, tokens):
        return (model(tokens, attention_mask=tokens > 5)[pooled] - 1)[..., ::2].square().mean()

    batches = [torch.randint(50, shape) for shape in ((2, 9), (2, 9), (3, 17))]
    assert_trains_alike(model, batches, loss_of, allowed=["embedding_dense_backward"])


def _attend(self, x):
    query, key, value = self.first(x).unflatten(2, (6, 4)).transpose(1, 2).split([4, 1, 1], 1)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


LAYERS = {
    "depthwise": lambda: (nn.Sequential(nn.Conv2d(6, 6, 3, 2, 1, groups=6), nn.Hardswish(), nn.AvgPool2d(2)), 6, 9, 8),
    "grouped": lambda: (nn.Sequential(nn.Conv1d(6, 8, 3, dilation=2, groups=2), nn.GroupNorm(2, 8), nn.SiLU()), 6, 20),
    "volumes": lambda: (nn.Sequential(nn.Conv3d(2, 4, 2), nn.InstanceNorm3d(4, affine=True), nn.ELU()), 2, 4, 5, 6),
    "norms": lambda: (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(1), nn.RMSNorm(8), nn.Tanh()), 5, 8),
    "slices": lambda: (net(lambda self, x: self.first(x)[:, 0, 1:5].log_softmax(1), first=nn.Linear(8, 8)), 5, 8),
    "causal attention": lambda: (net(_attend, first=nn.Linear(8, 24)), 7, 8),
    "shared weights": lambda: (net(lambda self, x: self.first(self.first(x).sigmoid()), first=nn.Linear(8, 8)), 8),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    torch.manual_seed(0)
    model, *shape = LAYERS[name]()
    assert_trains_alike(model.train(), _batches(*shape))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_optimizers(options):
    assert_trains_alike(_perceptron(), _batches(6), optimizer=lambda each: torch.optim.AdamW(each, eps=1e-3, **options))


def test_frozen_parameters_and_unused_inputs_get_no_gradient():
    model = net(lambda self, x, spare: self.body(x), body=_perceptron(), unused=nn.Linear(2, 2)).train()
    model.body[0].requires_grad_(False)
    spare = torch.ones(2, requires_grad=True)
    assert_trains_alike(model, _batches(6), lambda model, x: model(x, spare).square().mean())
    assert spare.grad is None


def test_gradients_accumulate_over_calls_and_backward_passes():
    def loss_of(model, x):
        _squares(model, x * 2).backward()
        loss = _squares(model, x) + _squares(model, x + 1)
        loss.backward(retain_graph=True)
        return loss

    assert_trains_alike(_perceptron(), _batches(6), loss_of)


def test_an_unused_result_spoils_nothing_whichever_it_is():
    model = net(lambda self, x: (self.a(x), (self.b(x) * 0).sqrt()), a=nn.Linear(6, 2), b=nn.Linear(6, 2)).train()
    fast, x = torchweld.optimize(model), torch.randn(4, 6)
    for used in (1, 0, 0, 1, 0):
        fast.zero_grad()
        x.requires_grad_().grad = None
        fast(x)[used].sum().backward()
        assert (model.a.weight.grad is None, model.b.weight.grad is None) == (bool(used), not used)
        assert bool(x.grad.isfinite().all()) != used
    assert reasons(fast) == []


def test_train_mode_sees_writes_through_data():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = torchweld.optimize(model)
    with torch.no_grad():
        for _ in range(2):
            assert_same(fast(x), model(x))
            model.weight.data.mul_(2)
    assert reasons(fast) == []


def test_changing_a_saved_tensor_raises_as_in_eager():
    fast = torchweld.optimize(nn.Linear(4, 3))
    for _ in range(2):
        fast(torch.randn(2, 4)).sum().backward()
        x = torch.randn(2, 4)
        loss = fast(x).sum()
        x.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_second_backward_needs_retain_graph():
    loss = torchweld.optimize(nn.Linear(4, 3))(torch.randn(2, 4)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_inner_gradients_show_after_compiled_steps():
    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(hidden).sum(), hidden

    model = net(forward, first=nn.Linear(6, 4), last=nn.Linear(4, 1)).train()
    fast = assert_trains_alike(model, _batches(6), lambda model, x: model(x)[0])
    loss, hidden = fast(torch.randn(2, 6))
    hidden.retain_grad()
    loss.backward()
    assert_same(hidden.grad.contiguous(), model.last.weight.detach().repeat(2, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def loss_of(model, x):
        return checkpoint(model, x, use_reentrant=reentrant).square().mean()

    assert_trains_alike(_perceptron(), _batches(6), loss_of, allowed=None)
    inside = net(lambda self, x: checkpoint(self.body, x, use_reentrant=reentrant), body=_perceptron()).train()
    assert_trains_alike(inside, _batches(6), allowed=None)


def test_a_gradient_penalty():
    def loss_of(model, x):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_trains_alike(
        nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1, False)), _batches(6), loss_of, allowed=None
    )


@pytest.mark.parametrize("isa", ["avx512_bf16", "avx2"])
def test_bf16_keeps_weights_and_gradients_in_fp32(isa, monkeypatch):
    monkeypatch.setattr(torchweld._api, "isa_or_warn", lambda: torchweld._codegen.isa.ISAS[isa])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 6))
    eager, fast, x = (
        copy.deepcopy(model),
        torchweld.optimize(model, dtype=torch.bfloat16, engine="native"),
        torch.randn(4, 4, 10),
    )
    for each in (eager, fast, eager, fast):
        each(x).square().sum().backward()
    assert_same(*([(p, p.grad) for p in each.parameters()] for each in (fast, eager)), 0.03)
    precisions = {step.precision for step in torchweld.explain(fast).steps if "convolution" in step.operators}
    assert precisions == {"bf16" if isa == "avx512_bf16" else "fp32"}


def test_autocast():
    model, x = nn.Sequential(nn.Linear(6, 20), nn.LayerNorm(20), nn.Linear(20, 4)), torch.randn(8, 6)
    eager, fast = copy.deepcopy(model), torchweld.optimize(model)
    for each in (eager, fast, eager, fast):
        with torch.autocast("cpu"):
            loss = each(x).float().square().sum()
        loss.backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (fast, eager)), 0.05)
    assert reasons(fast) == []


@pytest.mark.parametrize("create_graph", [False, True])
def test_freezing_between_forward_and_backward_leaves_later_steps_alone(create_graph):
    model, x = nn.Sequential(nn.Linear(6, 4), nn.Tanh()), torch.randn(3, 6, requires_grad=True)
    eager, fast, seen = copy.deepcopy(model), torchweld.optimize(model), []
    for each in (fast, eager):
        loss = _squares(each, x)
        each.requires_grad_(False)
        of_input = torch.autograd.grad(loss, x, create_graph=create_graph)[0].detach()
        each.requires_grad_(True)
        _squares(each, x).backward()
        assert all(parameter.grad is not None for parameter in each.parameters())
        seen.append((of_input, [parameter.grad for parameter in each.parameters()]))
    assert_same(*seen)
    assert create_graph or reasons(fast) == []


_SCALE = torch.ones(3)


def test_changing_a_global_tensor_before_backward_raises_as_in_eager():
    fast = torchweld.optimize(net(lambda self, x: self.first(x) * _SCALE, first=nn.Linear(4, 3)).train())
    for _ in range(2):
        loss = fast(torch.randn(2, 4)).sum()
        _SCALE.neg_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        fast(torch.randn(2, 4)).sum().backward()
    assert reasons(fast) == []


def test_a_seed_gives_eagers_numpy_draws():
    def forward(self, x):
        hidden = self.first(x) * torch.from_numpy(np.random.rand(3)).float()
        return F.dropout(hidden if hidden.sum() > 0 else -hidden)

    def loss_of(model, x):
        np.random.seed(0)
        return _squares(model, x)

    model = net(forward, first=nn.Linear(6, 3)).train()
    assert_trains_alike(model, _batches(6, sizes=(4, 4)), loss_of, allowed=None)

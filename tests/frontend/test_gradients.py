"""Gradients are eager's, in eval mode and in train mode."""

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, both_entry_points, net, reasons


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def build():
    def forward(self, x):
        hidden = Reversed.apply(self.drop(self.norm(self.first(x)))).tanh()
        return self.last(hidden), hidden, hidden.argmax(1)

    torch.manual_seed(0)
    return net(forward, first=nn.Linear(4, 6), norm=nn.BatchNorm1d(6), drop=nn.Dropout(), last=nn.Linear(6, 2))


def backward_twice(model, x):
    for _ in range(2):
        y, hidden, _ = model(x)
        (y.square().sum() + hidden.sum()).backward()


def one_output(model, x):
    model(x)[1].sum().backward()


def in_place_on_the_output(model, x):
    model(x)[0].mul_(3).relu_().sum().backward()


def two_calls_one_backward(model, x):
    model(model(x)[1][:, :4])[0].sum().backward()


def frozen_layer(model, x):
    model.first.requires_grad_(False)
    model(x.detach())[0].sum().backward()


def mode_switch_before_backward(model, x):
    y = model(x)[0]
    model.train()
    y.sum().backward()


def double_backward(model, x):
    (slope,) = torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)
    slope.square().sum().backward()


def gradient_of_one_output_by_another(model, x):
    y, hidden, _ = model(x)
    return torch.autograd.grad(y.square().sum(), hidden)


def retained_gradient(model, x):
    y, hidden, _ = model(x)
    hidden.retain_grad()
    (y.square().sum() + hidden.sum()).backward()
    return hidden.grad


def hook_on_an_output(model, x):
    y, hidden, _ = model(x)
    hidden.register_hook(lambda gradient: gradient * 3)
    y.sum().backward()


def training_between_evaluations(model, x):
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        model.train()(x)[0].sum().backward()
        optimizer.step()
        with torch.no_grad():
            results.append(model.eval()(x))
    return results


def assert_same_gradients(use, entry):
    def outcome(model):
        x = torch.randn(5, 4, requires_grad=True)
        return use(model, x), x.grad, [parameter.grad for parameter in model.parameters()], list(model.buffers())

    fast = entry(build())
    assert_same(outcome(fast), outcome(build()))
    if use is backward_twice:  # the first backward has shown that later calls need eager
        assert any("Python code" in reason for reason in reasons(fast))
    else:
        assert_kernels_ran(fast)


@both_entry_points
@pytest.mark.parametrize(
    "use",
    [
        backward_twice,
        one_output,
        in_place_on_the_output,
        two_calls_one_backward,
        frozen_layer,
        mode_switch_before_backward,
        gradient_of_one_output_by_another,
        retained_gradient,
        hook_on_an_output,
        training_between_evaluations,
    ],
)
def test_gradients_are_eagers(use, entry):
    assert_same_gradients(use, entry)


def test_double_backward():
    assert_same_gradients(double_backward, torchweld.optimize)  # Dynamo cuts it at a custom Function, with any backend


def test_a_hook_that_forward_puts_on_a_tensor():
    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda gradient: setattr(self, "gradient", gradient))
        return self.last(hidden)

    model, x = net(forward, first=nn.Linear(4, 6), last=nn.Linear(6, 2)), torch.randn(5, 4)
    fast = torchweld.optimize(model)
    for each in (fast, model):
        each(x).sum().backward()
    assert_same(fast.gradient, model.gradient)
    assert_kernels_ran(fast)


def test_function_transforms():
    model, x = build(), torch.randn(5, 4)
    fast = torchweld.optimize(model)
    assert_same(torch.func.jacrev(lambda x: fast.last(x))(x[0].repeat(2)[:6]), model.last.weight.clone())
    assert_same(torch.vmap(fast.first)(x), model.first(x))


@both_entry_points
@torch.no_grad()
def test_autocast_on_and_off(entry):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3)).eval(), torch.randn(5, 4)
    fast = entry(model)
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert_same(fast(x), model(x), 0.03 if enabled else 1e-4)
    assert_kernels_ran(fast)

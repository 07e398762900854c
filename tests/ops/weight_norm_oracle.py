"""Inputs for weight norm, and their answers from stock torch in float64."""

import torch

from torchweld import ops

BOUNDS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def inputs(shape, dim, dtype=torch.float32, deviation=1.0, device="cpu"):
    """v, g and the weight's gradient. g grows with v, or else v's gradient would be too small for float16 to hold."""
    generator = torch.Generator(device).manual_seed(0)
    v, grad = (torch.randn(shape, generator=generator, device=device) for _ in range(2))
    g = torch.rand(ops.norm_shape(v, dim), generator=generator, device=device) + 0.5
    return (v * deviation).to(dtype), (g * deviation).to(dtype), grad.to(dtype)


def with_gradients(function, v, g, grad, dim):
    v, g = v.detach().requires_grad_(), g.detach().requires_grad_()
    weight = function(v, g, dim)
    return weight.detach(), *torch.autograd.grad(weight, (v, g), grad)


def stock(v, g, dim):
    return v * (g / torch.norm_except_dim(v, 2, -1 if dim is None else dim))


def exact(v, g, grad, dim):
    return with_gradients(stock, v.double(), g.double(), grad.double(), dim)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_accurate(results, v, g, grad, dim):
    """`results` holds the weight and the gradients of v and g."""
    for name, actual, expected, like in zip(("weight", "grad_v", "grad_g"), results, exact(v, g, grad, dim), (v, v, g)):
        assert (actual.shape, actual.dtype, actual.device) == (like.shape, like.dtype, like.device)
        error = relative_error(actual, expected)
        assert error <= BOUNDS[like.dtype], f"{name} of {tuple(v.shape)}, {v.dtype}, dim {dim}: {error:.2e}"


def check(v, g, grad, dim, function=ops.weight_norm):
    assert_accurate(with_gradients(function, v, g, grad, dim), v, g, grad, dim)

"""Values and gradients, on the CPU and on a GPU if there is one."""

import pytest
import torch

from tests.ops.weight_norm_oracle import BOUNDS, check, exact, inputs, relative_error, with_gradients
from torchweld import ops

every_dtype = pytest.mark.parametrize("dtype", BOUNDS, ids=str)
every_dim = pytest.mark.parametrize("dim", [0, 1, 2, None])


@every_dtype
@every_dim
@pytest.mark.parametrize("deviation", [1, 6, 3000])
@pytest.mark.parametrize("shape", [(7, 5, 3), (130, 33, 70), (3, 512, 1024)], ids=str)
def test_is_within_its_bound_of_float64(kernels_only, device, shape, deviation, dim, dtype):
    check(*inputs(shape, dim, dtype, deviation, device), dim)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((40, 20), 0), ((40, 20), 1), ((40, 20), -1), ((40, 20), -2), ((6, 1, 9), 1), ((4, 5, 3, 2, 3), -3), ((9,), None)],
)
def test_ranks_and_negative_dims_mean_what_they_do_in_torch(kernels_only, device, shape, dim):
    v, g, grad = inputs(shape, dim, device=device)
    assert ops.norm_shape(v, dim) == torch.norm_except_dim(v, 2, -1 if dim is None else dim).shape
    check(v, g, grad, dim)


@pytest.mark.parametrize(("shape", "dim"), [((9,), 0), ((), None)])
def test_a_channel_of_one_element_keeps_its_sign(kernels_only, device, shape, dim):
    v, g, grad = inputs(shape, dim, device=device)
    results = with_gradients(ops.weight_norm, v, g, grad, dim)
    torch.testing.assert_close(results, (g * v.sign(), torch.zeros_like(v), grad * v.sign()))


@every_dim
def test_norms_are_float32_and_outgrow_float16(kernels_only, device, dim):
    v, g, _ = inputs((40, 50, 60), dim, torch.float16, 3000, device)
    _, norms = ops.weight_norm(v, g, dim, return_norms=True)
    assert (norms.dtype, norms.shape) == (torch.float32, g.shape)
    assert norms.min() > torch.finfo(torch.float16).max
    assert relative_error(norms, torch.norm_except_dim(v.double(), 2, -1 if dim is None else dim)) < 1e-6


@every_dim
def test_g_may_be_float32_beside_a_narrow_v(kernels_only, device, dim):
    v, g, grad = inputs((7, 5, 70), dim, torch.bfloat16, device=device)
    check(v, g.float(), grad, dim)


@every_dtype
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("filler", [0.0, float("nan"), float("inf")])
def test_a_zero_or_non_finite_row_gives_nan_where_torch_does(kernels_only, device, filler, dim, dtype):
    v, g, grad = inputs((7, 5, 3), dim, dtype, device=device)
    v.select(dim, 1).fill_(filler)
    ours, theirs = (with_gradients(function, v, g, grad, dim) for function in (ops.weight_norm, torch._weight_norm))
    for actual, expected in zip(ours, theirs):
        assert actual.isnan().any()
        assert torch.equal(actual.isnan(), expected.isnan())


@every_dim
def test_takes_any_strides(kernels_only, device, dim):
    v, g, grad = inputs((6, 10, 70), dim, device=device)
    spaced_g = torch.stack([g, g], -1)[..., 1]
    check(v.permute(2, 0, 1).contiguous().permute(1, 2, 0), spaced_g, grad[:1].expand_as(v), dim)
    check(torch.cat([v.new_zeros(1), v.flatten()])[1:].view_as(v), g, grad, dim)


@every_dim
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3), (2, 4, 0)], ids=str)
def test_empty_inputs(device, shape, dim):
    v, g, grad = inputs(shape, dim, device=device)
    weight, grad_v, grad_g = with_gradients(ops.weight_norm, v, g, grad, dim)
    assert weight.shape == grad_v.shape == shape
    assert torch.equal(grad_g, torch.zeros_like(g))
    assert torch.equal(ops.weight_norm(v, g, dim, return_norms=True)[1], torch.zeros_like(g))


@every_dim
def test_float64_stays_float64(device, dim):
    v, g, grad = inputs((7, 5, 3), dim, torch.float64, device=device)
    results = with_gradients(ops.weight_norm, v, g, grad, dim)
    torch.testing.assert_close(results, exact(v, g, grad, dim), rtol=1e-12, atol=1e-12)


@every_dim
def test_weight_and_norms_have_first_and_second_derivatives(dim):
    leaves = [tensor.requires_grad_() for tensor in inputs((3, 2, 2), dim, torch.float64)[:2]]

    def function(v, g):
        return ops.weight_norm(v, g, dim, return_norms=True)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, leaves)


def test_works_under_torch_func(device):
    v, g, grad = inputs((7, 5, 3), 1, device=device)
    gradient = torch.func.grad(lambda v, grad: (ops.weight_norm(v, g, 1) * grad).sum())
    each = torch.func.vmap(gradient, in_dims=(None, 0))(v, torch.stack([grad, 2 * grad]))
    assert relative_error(each[1], 2 * exact(v, g, grad, 1)[1]) < 1e-5

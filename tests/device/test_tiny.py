"""The shortcut for plain tensors calls methods, which must be the operators that they stand for."""

import pytest
import torch

from torchweld.ipex import DEVICE
from torchweld.ipex._device import tiny
from torchweld.ipex._device.operators import parameters, with_kernel_for

POINTWISE = [op for op in with_kernel_for("CPU") if tiny._method_of(op) and torch.Tag.pointwise in op.tags]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("other_shape", [(3, 2), ()], ids=str)
def test_every_pointwise_shortcut_gives_the_cpus_result(dtype, other_shape):
    torch.manual_seed(0)
    compared = 0
    for op in POINTWISE:
        if any(each.kwarg_only and not each.has_default_value() for each in parameters(op)):
            continue
        others = [torch.rand(other_shape) for each in parameters(op)[1:] if not each.kwarg_only]
        inputs = [(tensor * 3 + 1).to(dtype) for tensor in (torch.rand(2, 3).t(), *others)]
        twins = [tensor.to(DEVICE) for tensor in inputs]
        try:
            expected = op(*inputs)
        except RuntimeError:  # no kernel for this dtype
            continue
        result = tiny.with_shortcut(op, lambda *_: pytest.fail("the longer path ran"))(*twins)
        assert result.device.type == DEVICE and result.stride() == expected.stride(), op
        torch.testing.assert_close([result.cpu(), twins[0].cpu()], [expected, inputs[0]], equal_nan=True, msg=str(op))
        compared += 1
    assert compared > 100


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool], ids=str)
def test_numbers_promote_as_on_the_cpu(dtype):
    x = torch.arange(3).to(dtype)
    for function in (lambda x: x * 0.1, lambda x: x + 2, lambda x: x / 3, lambda x: x * True, lambda x: 7 // (x + 1)):
        torch.testing.assert_close(function(x.to(DEVICE)).cpu(), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(3,), ()], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_numbers_and_cpu_operands_in_a_recorded_graph(dtype, shape):
    results = []
    for device in (DEVICE, "cpu"):
        x = torch.full(shape, 3, dtype=dtype, device=device, requires_grad=True)
        y = ((x * 0.1 + 2) / 3 * torch.full(shape, 5, dtype=dtype)).mul_(7)
        results.append([tensor.cpu() for tensor in (y, *torch.autograd.grad(y.sum(), x))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("records", [False, True])
def test_remembered_numbers_give_the_cpus_bits(dtype, records):
    numbers = [0.0, -0.0, 1, 1.0, 0.1, 2**24 + 1, 2**53 + 1, 1e-50, 1e30, 1e300, float("inf"), float("nan")]
    x = torch.tensor([-3.0, 0.0, 0.7], dtype=dtype, requires_grad=records)
    twin, hits = x.to(DEVICE), tiny._scalar.cache_info().hits
    for number in numbers * 2:
        for function in (torch.mul, torch.add, torch.sub, torch.div):
            result, expected = function(twin, number).cpu(), function(x, number)
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
            assert torch.equal(result.nan_to_num().signbit(), expected.nan_to_num().signbit())
    assert tiny._scalar.cache_info().hits > hits


def test_a_number_first_met_in_inference_mode_can_be_saved_for_backward():
    with torch.inference_mode():
        torch.ones(2, device=DEVICE) * 0.8125
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    (x * 0.8125).sum().backward()
    assert x.grad.tolist() == [0.8125] * 2


@pytest.mark.parametrize("shapes", [[(3,), (3,)], [(2, 3), (3,)], [(2, 3), (3, 4)], [(5, 2, 3), (3, 4)]], ids=str)
@pytest.mark.parametrize("places", [(DEVICE, "cpu"), ("cpu", DEVICE)], ids=str)
def test_matmul_leaves_each_gradient_on_its_operands_device(shapes, places):
    torch.manual_seed(0)
    plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
    mixed = [x.detach().to(place).requires_grad_() for x, place in zip(plain, places)]
    for a, b in (plain, mixed):
        (a @ b).square().sum().backward()
    assert [x.grad.device.type for x in mixed] == list(places)
    torch.testing.assert_close([x.grad.cpu() for x in mixed], [x.grad for x in plain])

import pytest
import torch
import torch.nn.functional as F

from tests.support.modules import compare, optimized
from tests.support.tensors import values


def test_an_unknown_operator_runs_between_kernels():
    report = compare(lambda x: (x.T * 2).sort(0).indices + 1, values(5, 7), then=[(values(3, 4),)], native=False)
    assert {step.operators for step in report.fallbacks} == {("sort",)}
    assert "native" in {step.engine for step in report.steps}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_write_into_a_dtype_with_no_kernel(dtype):
    def function(x):
        y = x * 2
        y[1] = x[0]
        return y.T.reshape(-1)

    assert compare(function, values(3, 5).to(dtype), native=False).fallbacks


def test_a_result_that_tracing_got_wrong_comes_from_eager():
    compare(lambda x: x**True, values(7, dtype=torch.bool), native=False)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.any(1), lambda x: x.softmax(1), lambda x: x.sum(1), lambda x: x @ x.T, lambda x: F.pad(x, (1, 1))],
)
def test_a_slice_that_becomes_empty(function):
    compare(lambda x: function(x[:, 4:]), values(3, 7), then=[(values(3, 4),)], native=False)


def test_the_maximum_of_a_slice_that_becomes_empty_raises_eagers_error():
    fast = optimized(lambda x: x[:, 4:].max())
    fast(values(3, 7))
    with pytest.raises(RuntimeError, match="Expected reduction dim to be specified"):
        fast(values(3, 4))

"""The Triton kernel: in the interpreter on any machine, and on a GPU if there is one."""

import collections
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.ops.triton_cases import INTERPRETED, ONE_LAUNCH, TWO_LAUNCHES, check_kernel
from tests.ops.weight_norm_oracle import BOUNDS, inputs, relative_error, with_gradients
from torchweld import ops
from torchweld.ops._weight_norm import cuda
from torchweld.ops._weight_norm.arguments import Axes

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
from torchweld.ops._weight_norm import cuda
print(cuda.forward(torch.full((1, 4), 3.0), torch.ones(1, 1), 0)[0].tolist())
"""


def python(*arguments, **environment):
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment}
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.parametrize("itemsize", [2, 4])
def test_the_cases_take_the_launches_that_they_claim(itemsize):
    assert {cuda.tiling(Axes(*shape), itemsize).parts for shape in ONE_LAUNCH} == {1}
    assert all(cuda.tiling(Axes(*shape), itemsize).parts > 1 for shape in TWO_LAUNCHES)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_in_the_interpreter():
    # Triton reads the variable as it is imported, hence a new process.
    output = python("-m", "tests.ops.triton_cases", TRITON_INTERPRET="1").stdout
    assert output.count("passed") == len(INTERPRETED)


@pytest.mark.parametrize("shape", [ONE_LAUNCH[0], TWO_LAUNCHES[1]], ids=str)
def test_compiles_for_a_gpu_without_one(monkeypatch, shape):
    # The interpreter accepts Python that the compiler refuses.
    triton = pytest.importorskip("triton")
    kernel, binaries = cuda._kernel(), []
    pointers = {torch.float32: "*fp32", torch.bfloat16: "*bf16"}

    def compile_only(*arguments, **options):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if isinstance(value, torch.Tensor):
                signature[parameter.name] = pointers[value.dtype]
            elif parameter.is_constexpr or value in (None, 1):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = "i32"
        source = triton.compiler.ASTSource(kernel, signature, constants)
        binaries.append(
            triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), options).asm["cubin"]
        )

    monkeypatch.setattr(cuda, "_kernel", lambda: collections.defaultdict(lambda: compile_only))
    v, g, grad = inputs(shape, 1, torch.bfloat16)
    cuda.backward(grad, v, g, cuda.forward(v, g, 1)[1], 1)
    assert len(set(binaries)) == (2 if shape in ONE_LAUNCH else 4)


def test_without_triton_the_definition_runs_with_a_warning():
    process = python("-c", WITHOUT_TRITON)
    assert process.stdout.strip() == "[[0.5, 0.5, 0.5, 0.5]]"
    assert "pip install 'torchweld[cuda]'" in process.stderr


@needs_gpu
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("shape", ONE_LAUNCH + TWO_LAUNCHES, ids=str)
def test_on_a_gpu(kernels_only, shape, dtype):
    check_kernel(shape, dtype, "cuda")


@needs_gpu
@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_every_run_gives_the_same_bits(kernels_only, dim):
    arguments = inputs((30, 512, 1024), dim, device="cuda")
    first, second = (with_gradients(ops.weight_norm, *arguments, dim) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_gpu
@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_past_two_to_the_31_elements(kernels_only, dim):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    v, grad = (torch.randn(130, 4096, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    g = torch.ones(ops.norm_shape(v, dim), device="cuda")
    weight, grad_v, grad_g = with_gradients(ops.weight_norm, v, g, grad, dim)

    def channel_sums(a, b):
        """A slice at a time, since the whole would not fit in float64."""
        slices = [(x.double() * y).sum_to_size(g.shape[1:]) for x, y in zip(a, b)]
        return torch.stack(slices).sum_to_size(g.shape)

    norms = channel_sums(v, v).sqrt()
    exact_grad_g = channel_sums(v, grad) / norms
    assert relative_error(grad_g, exact_grad_g) < 1e-4
    for index in (0, -1):
        norm, along = norms.expand(v.shape)[index], exact_grad_g.expand(v.shape)[index]
        assert relative_error(weight[index], v[index] / norm) < BOUNDS[v.dtype]
        assert relative_error(grad_v[index], (grad[index] - v[index] * along / norm) / norm) < BOUNDS[v.dtype]

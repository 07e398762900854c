"""The generated kernels: each one's edges, every vector width, and the cache of programs."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.ops.weight_norm_oracle import BOUNDS, check, inputs, with_gradients
from torchweld import ops
from torchweld._codegen.isa import ISAS
from torchweld._kernels import weight_norm as kernels
from torchweld.ops._weight_norm import cpu, operators

# The middle axis is the one kept.
EDGES = {
    "WholeChannels": [
        (1, 3, 2),
        (1, 33, 15),
        (1, 2, 17),
        (3, 5, 64),
        (2, 40, 255),
        (2, 3, 257),
        (3, 2, 1025),
        (1, 33, 16385),
    ],
    "RowParts": [(1, 1, 16385), (2, 3, 32768), (1, 7, 50001), (1, 5, 200000)],
    "SumColumns": [
        (2, 3, 1),
        (9000, 3, 1),
        (24, 2, 5),
        (7, 17, 1),
        (9, 16, 3),
        (128, 5, 63),
        (129, 301, 7),
        (300, 2, 100),
        (5, 4001, 2),
    ],
}


@pytest.fixture
def planned(kernels_only, monkeypatch):
    """The name of the first kernel of each program that gets built."""
    names, plan = [], cpu.launch_weight_norm

    def recording(*args):
        launches = plan(*args)
        names.append(type(launches[0].kernel).__name__)
        return launches

    monkeypatch.setattr(cpu, "launch_weight_norm", recording)
    return names


@pytest.fixture(autouse=True)
def fresh_programs():
    cpu._program.cache_clear()
    yield
    cpu._program.cache_clear()


@pytest.fixture(params=[False, True], ids=["cached stores", "streaming stores"])
def streaming(request, monkeypatch):
    monkeypatch.setattr(kernels, "_outgrows_caches", lambda *_: request.param)
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("kernel", EDGES)
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_sizes_around_every_edge(planned, monkeypatch, isa, dtype, kernel):
    monkeypatch.setattr(cpu, "select_isa", lambda: ISAS[isa])
    for shape in EDGES[kernel]:
        check(*inputs(shape, 1, dtype), 1)
    assert planned == [kernel] * 2 * len(EDGES[kernel])


@pytest.mark.parametrize("kernel", EDGES)
def test_nothing_is_written_past_a_result(planned, monkeypatch, streaming, kernel):
    margins = []

    def fenced(shape, strides, dtype):
        block = torch.full((math.prod(shape) + 64,), 7.0, dtype=dtype)
        margins.extend([block[:33], block[-31:]])
        return block.as_strided(shape, strides, 33)  # and no line is aligned

    monkeypatch.setattr("torchweld._runtime.program.empty_strided_cpu", fenced)
    for shape in EDGES[kernel]:
        check(*inputs(shape, 1, torch.float16), 1)
    assert len(margins) == 8 * len(EDGES[kernel])
    assert all((margin == 7).all() for margin in margins)


@pytest.mark.parametrize("kernel", EDGES)
@pytest.mark.parametrize(("isa", "dtype"), [("avx512", torch.float32), ("avx2", torch.bfloat16)], ids=str)
def test_streaming_stores_change_no_bit(planned, monkeypatch, isa, dtype, kernel):
    monkeypatch.setattr(cpu, "select_isa", lambda: ISAS[isa])
    results, chosen = [], []
    for streams in (False, True):
        cpu._program.cache_clear()
        monkeypatch.setattr(kernels, "_outgrows_caches", lambda *_, streams=streams: chosen.append(streams) or streams)
        results.append([with_gradients(ops.weight_norm, *inputs(shape, 1, dtype), 1) for shape in EDGES[kernel]])
    assert True in chosen
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_plain_tensors_skip_the_dispatcher_and_others_do_not(kernels_only, monkeypatch):
    v, g, grad = inputs((7, 5, 3), 1)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.torchweld.weight_norm: lambda *_, **__: 1}) as mode:
        ops.weight_norm(v, g, 1)
    assert mode.get_total_flops() == 1
    assert torch.equal(ops.weight_norm(torch._neg_view(v), g, 1), ops.weight_norm(-v, g, 1))
    for name in ("forward", "backward"):
        monkeypatch.delattr(operators, name)
    check(v, g, grad, 1)


@pytest.mark.parametrize("kernel", EDGES)
def test_the_thread_count_changes_the_program_but_not_one_bit(planned, set_threads, kernel):
    for shape in EDGES[kernel][-3:]:
        arguments, results = inputs(shape, 1), []
        for threads in (1, 3):
            set_threads(threads)
            results.append(with_gradients(ops.weight_norm, *arguments, 1))
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(planned) == 3 * 2 * 2


def test_a_program_is_reused_and_results_outlive_later_calls(planned):
    v, g, _ = inputs((7, 5, 3), 1)
    first, second = ops.weight_norm(v, g, 1), ops.weight_norm(-v, g, 1)
    assert len(planned) == 1
    assert torch.equal(first, -second)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_a_cpu_without_kernels_runs_the_definition(monkeypatch, dim, dtype):
    monkeypatch.setattr(cpu, "select_isa", lambda: None)
    monkeypatch.setattr(cpu, "Program", lambda *args: pytest.fail("a kernel was built"))
    check(*inputs((20, 30, 40), dim, dtype, 3000), dim)

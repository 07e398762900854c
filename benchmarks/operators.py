"""Times torchweld's weight norm against torch's. Run `python -m benchmarks.operators --help`."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from importlib import metadata

import torch

from torchweld import ops

from .host import cpu_name
from .metrics import WrongAnswer
from .tensors import Recorded, require_right

SHAPES = {"cpu": ["3x512x1024", "512x256x16", "768x48x128"]}
SHAPES["cuda"] = [*SHAPES["cpu"], "256x512x1024"]
DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
CALLS_PER_GRAPH = 10
FAILED = "failed"
Call = Callable[[], object]


def forward_and_step(function: Callable, v: torch.Tensor, g: torch.Tensor, grad: torch.Tensor, dim: int) -> list[Call]:
    """The forward alone, and the forward with both gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in (v, g)]
    return [lambda: function(v, g, dim), lambda: torch.autograd.grad(function(*leaves, dim), leaves, grad)]


def definition(v: torch.Tensor, g: torch.Tensor, dim: int) -> torch.Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def as_graph(call: Call) -> Call:
    """Several calls in one CUDA graph, which leaves out the host's share of the time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_PER_GRAPH):
            call()
    return graph.replay


def microseconds(call: Call, repeats: int, wait: Call) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats * 1e6


def race(calls: list[Call], wait: Call, rounds: int) -> list[float]:
    """Each call's median time. They take turns, so that a drifting machine treats all alike."""
    for call in calls:
        call()
    repeats = [max(int(5000 / microseconds(call, 2, wait)), 2) for call in calls]
    times = [[microseconds(call, count, wait) for call, count in zip(calls, repeats)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def measure(v: torch.Tensor, dim: int, rounds: int) -> list[str]:
    g = torch.rand(ops.norm_shape(v, dim), dtype=v.dtype, device=v.device) + 0.5
    grad = torch.randn_like(v)
    answers = [call() for call in forward_and_step(definition, v.double(), g.double(), grad.double(), dim)]
    sides = [forward_and_step(function, v, g, grad, dim) for function in (torch._weight_norm, ops.weight_norm)]
    wait = torch.cuda.synchronize if v.is_cuda else lambda: None
    precision, cells = DTYPES[str(v.dtype).removeprefix("torch.")], []
    for in_graph in (False, True) if v.is_cuda else (False,):
        for *calls, expected in zip(*sides, answers):
            pair = [Recorded(call) for call in calls]
            medians = race([as_graph(call) if in_graph else call for call in pair], wait, rounds)
            theirs, ours = (each / CALLS_PER_GRAPH if in_graph else each for each in medians)
            try:
                for name, call in zip(("torch", "torchweld"), pair):
                    require_right(name, call.last, expected, precision)
                cells.append(f"{theirs:.0f} / {ours:.0f} ({theirs / ours:.2f}x)")
            except WrongAnswer as wrong:
                cells.append(f"{FAILED}: {wrong}")
    return cells


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--shapes", nargs="+", metavar="AxBxC")
    parser.add_argument("--dtypes", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    columns = ["forward", "with backward"]
    if options.device == "cpu":
        print(f"{cpu_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {metadata.version('triton')}")
        columns += [f"{column}, in a graph" for column in columns]
    else:
        parser.error("torch sees no CUDA device")
    print("Microseconds: torch / torchweld (speed-up)\n")
    print_row("shape", "dtype", "dim", *columns)
    print_row(*["---"] * (3 + len(columns)))
    has_failed = False
    for shape in options.shapes or SHAPES[options.device]:
        for dtype in options.dtypes:
            v = torch.randn(*map(int, shape.split("x")), dtype=getattr(torch, dtype), device=options.device)
            for dim in range(v.dim()):
                cells = measure(v, dim, options.rounds)
                print_row(shape, dtype, dim, *cells)
                has_failed |= any(cell.startswith(FAILED) for cell in cells)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

"""The costs that are measured on small modules, each written to show one."""

import copy
import time
from functools import partial

import torch
from torch import nn

import torchweld
from benchmarks import host
from benchmarks.costs.measure import Figure, Fresh
from benchmarks.serving.measure import in_turns, peak_megabytes, race_pair, resident_megabytes
from benchmarks.tensors import require_right

_UPDATES = 720
_LARGE_ROWS, _SMALL_ROWS = 25088, 16  # of 512 floats: 49 MiB and 32 KiB
_TOKENS = (1280, 2560, 5120)


def in_kernels(fast: nn.Module) -> Figure:
    """Shows a model that avoided a cost by running in eager."""
    return Figure("share of the steps' time in generated kernels", 100 * torchweld.explain(fast).native_share, "%")


def weight_updates(fresh: Fresh) -> list[Figure]:
    return fresh(_weight_updates)


def _weight_updates() -> list[Figure]:
    model, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24))).eval(), torch.randn(32, 512)
    for layer in model:
        nn.init.orthogonal_(layer.weight)  # so that a stale weight in any layer shows in the answer
    fast = torchweld.optimize(model)
    for _ in range(3):
        fast(x)
    before = resident_megabytes()
    began = time.perf_counter()
    for update in range(_UPDATES):
        # One layer after another, so that long-lived packed copies lie between short-lived ones.
        model[update * len(model) // _UPDATES].weight.mul_(1.001)
        answer = fast(x)
    seconds = time.perf_counter() - began
    growth = host.resident_bytes() / 2**20 - before
    require_right("the last update", answer, model(x))
    each = Figure("an update and its call", seconds / _UPDATES * 1e3, "ms")
    return [Figure("growth in resident memory", growth, "MiB"), each, in_kernels(fast)]


class _RowWriter(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.layer = nn.Linear(512, 512)
        self.register_buffer("rows", torch.ones(rows, 512))

    def forward(self, x: torch.Tensor, index: torch.Tensor | None) -> torch.Tensor:
        h = self.layer(x)
        if index is None:
            self.rows[3] = h[0]
        else:
            self.rows[index] = h
        return h


def buffer_row(fresh: Fresh) -> list[Figure]:
    return fresh(_buffer_row)


def _buffer_row() -> list[Figure]:
    figures = []
    for kind, index in {"a fixed row": None, "a row that a tensor names": torch.tensor([5])}.items():
        eager = [_RowWriter(rows).eval() for rows in (_LARGE_ROWS, _SMALL_ROWS)]
        fast = [torchweld.optimize(copy.deepcopy(model)) for model in eager]
        x = torch.randn(1, 512)
        calls = [partial(model, x, index) for model in fast]
        in_turns(calls, 3)
        x.normal_()  # so that the check is of the timed calls' writes
        large, small = in_turns(calls, 51)
        for model, reference in zip(fast, eager):
            reference(x, index)
            require_right(kind, model.rows - 1, reference.rows - 1)
        figures += [Figure(f"{kind}, of 49 MiB", large * 1e3, "ms"), Figure(f"{kind}, of 32 KiB", small * 1e3, "ms")]
    return figures


class _Recurrence(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out, h = torch.empty_like(x), torch.zeros_like(x[0])
        for t in range(x.shape[0]):
            h = torch.tanh(self.layer(h) + x[t])
            out[t] = h
        return out


def write_loop(fresh: Fresh) -> list[Figure]:
    return fresh(_write_loop)


def _write_loop() -> list[Figure]:
    model, x = _Recurrence(256).eval(), torch.randn(128, 32, 256)
    fast = torchweld.optimize(model)
    for _ in range(3):
        fast(x)
    eager, ours = race_pair(partial(model, x), partial(fast, x), 31)
    times = [Figure("torchweld", ours * 1e3, "ms"), Figure("eager", eager * 1e3, "ms")]
    return [Figure("over eager's time", ours / eager, "times"), *times, in_kernels(fast)]


class _Attention(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def attention_memory(fresh: Fresh) -> list[Figure]:
    return fresh(_attention_memory, True) + fresh(_attention_memory, False)


def _attention_memory(optimized: bool) -> list[Figure]:
    model = _Attention(2, 128)
    called = torchweld.optimize(model) if optimized else model

    def step(module: nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
        module.zero_grad()
        with torch.enable_grad():
            module(x).square().sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    for _ in range(2):
        step(called, torch.randn(1, 64, 128))
    # All peaks are over one level, since the memory that a shorter step kept serves the next too.
    base, peaks = resident_megabytes(), {}
    for tokens in _TOKENS:
        x = torch.randn(1, tokens, 128)
        rises = [resident_megabytes() - base + peak_megabytes(partial(step, called, x)) for _ in range(2)]
        peaks[tokens] = max(rises)
    if not optimized:
        return [Figure(f"eager, {_TOKENS[-1]:,} tokens", peaks[_TOKENS[-1]], "MiB")]
    require_right("the gradients", step(called, x), step(model, x))
    return [*(Figure(f"{tokens:,} tokens", peak, "MiB") for tokens, peak in peaks.items()), in_kernels(called)]

"""The fixed cost of a call, calls from many threads, and no calls at all."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

import torchweld
from benchmarks import models
from benchmarks.serving.measure import ModelClock, Row, milliseconds, race_pair


def _repeat(call: Callable[[], object], times: int) -> object:
    """Gives the last result."""
    with torch.no_grad():
        for _ in range(times - 1):
            call()
        return call()


def _from_threads(call: Callable[[], object]) -> list[object]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_repeat, [call] * 8, [5] * 8))


def _idle_share(call: Callable[[], object]) -> float:
    call()
    time.sleep(0.2)  # OpenMP's threads spin for a moment
    used = time.process_time()
    time.sleep(1)
    return time.process_time() - used


def calls() -> Iterator[Row]:
    small, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4)).eval(), torch.randn(1, 16)
    times = race_pair(*[partial(_repeat, partial(each, x), 1000) for each in (small, torchweld.optimize(small))], 9)
    yield Row("One call of two tiny layers", *(f"{seconds * 1e3:.0f} µs" for seconds in times))

    model, args, kwargs = models.load("minilm")
    fast = torchweld.optimize(model)
    pair = [partial(each, *args, **kwargs) for each in (model, fast)]
    times, clock = race_pair(*pair, 21), ModelClock(fast)
    outside = clock.run(partial(_repeat, pair[1], 100)) / 100 * (1 - clock.share)
    yield Row("One call of MiniLM", *map(milliseconds, times), f"{outside * 1e6:.0f} µs of it outside kernels")
    times = race_pair(*[partial(_from_threads, call) for call in pair], 3)
    yield Row("MiniLM from 8 threads at once", *(f"{40 / seconds:.0f} calls/s" for seconds in times))
    yield Row("CPU use when idle", *(f"{_idle_share(call):.1%}" for call in pair))

"""What the parts share: timing in turns, memory, and the rows of the table."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from torch import nn

import torchweld
from benchmarks import host
from benchmarks.tensors import Recorded, require_right


class Row(NamedTuple):
    measure: str
    eager: str
    torchweld: str
    notes: str = ""


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's median time. Taking turns spreads the machine's drift over all of them."""
    return [statistics.median(times) for times in zip(*([timed(call) for call in calls] for _ in range(rounds)))]


def race_pair(eager: Callable[[], object], ours: Callable[[], object], rounds: int) -> list[float]:
    """`in_turns`, if the last timed calls agree."""
    pair = [Recorded(eager), Recorded(ours)]
    times = in_turns(pair, rounds)
    require_right("torchweld", pair[1].last, pair[0].last)
    return times


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.1f} ms"


def resident_megabytes() -> float:
    """Without what the allocator merely keeps for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return host.resident_bytes() / 2**20


def peak_megabytes(call: Callable[[], object]) -> float:
    """How far resident memory rises during the call."""
    before = resident_megabytes()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    call()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024 - before


def kernel_seconds(fast: nn.Module) -> float:
    return sum(step.seconds for step in torchweld.explain(fast).steps if step.engine == "native")


class ModelClock:
    """The kernels' share of the wall time inside an optimized model, with planning and all other Python counted."""

    def __init__(self, fast: nn.Module) -> None:
        self._fast, self._kernels, self._model, self._depth = fast, 0.0, 0.0, 0

    def run(self, call: Callable[[], object]) -> float:
        """The time of a client's call. Hooks would change how the model runs, so its stand-in's class is patched."""
        stand_in = type(self._fast.forward)
        forward = stand_in.__call__

        def timed_forward(*args: object, **kwargs: object) -> object:
            self._depth += 1
            began = time.perf_counter()
            result = forward(*args, **kwargs)
            self._depth -= 1
            self._model += 0 if self._depth else time.perf_counter() - began
            return result

        before = kernel_seconds(self._fast)
        with mock.patch.object(stand_in, "__call__", timed_forward):
            seconds = timed(call)
        self._kernels += kernel_seconds(self._fast) - before
        return seconds

    @property
    def share(self) -> float:
        return self._kernels / self._model

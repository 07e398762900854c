"""The inside of a contestant's process. It imports neither torch nor a peer until it knows which one it is."""

import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks import metrics
from benchmarks.runners import BaseRunner, Job

_MIN_CALLS = 3
_QUIET_SECONDS = 0.02
_QUIET_TIMEOUT_SECONDS = 10

_runner: BaseRunner
_call: Callable[[], object]
_first_answer: list[np.ndarray]
_expected: list[np.ndarray]


def start(job: Job, inputs: list[np.ndarray], scratch: str) -> float:
    """Compiles with empty caches. Returns the seconds from the loaded model to the first answer."""
    global _runner, _call, _first_answer
    os.environ["TORCHWELD_CACHE"] = os.path.join(scratch, "torchweld")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch, "inductor")
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache folder is.
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    _runner = importlib.import_module(f"benchmarks.runners.{job.runner}").Runner(job)
    began = time.perf_counter()
    _runner.compile()
    _call = _runner.bind(inputs)
    outputs = _call()
    seconds = time.perf_counter() - began
    _first_answer = _runner.to_arrays(outputs)
    wait_until_quiet()
    return seconds


def expect(expected: list[np.ndarray]) -> None:
    """Gives eager's answer in fp32, which comes before any turn."""
    global _expected
    _expected = expected
    _check("the first call", _first_answer)


def _check(what: str, actual: list[np.ndarray]) -> None:
    metrics.require_right(what, actual, _expected, metrics.ERROR_BOUNDS[_runner.job.dtype])


def take_turn(seconds: float) -> float:
    """The median time of the calls that fit in `seconds`. Raises `WrongAnswer` if the last of them gave one."""
    outputs = _call()  # Wakes the threads, and refills the caches that the others emptied.
    times = []
    deadline = time.perf_counter() + seconds
    while len(times) < _MIN_CALLS or time.perf_counter() < deadline:
        began = time.perf_counter()
        del outputs  # Freeing a result is part of a call's cost.
        outputs = _call()
        times.append(time.perf_counter() - began)
    try:
        _check("a timed call", _runner.to_arrays(outputs))
    finally:
        wait_until_quiet()
    return statistics.median(times)


def answer(inputs: list[np.ndarray]) -> list[np.ndarray]:
    return _runner.to_arrays(_runner.bind(inputs)())


def details() -> dict:
    return _runner.details()


def wait_until_quiet() -> None:
    """Thread pools spin for a while after their work, which would slow whoever runs next."""
    deadline = time.perf_counter() + _QUIET_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - used < 0.05 * _QUIET_SECONDS:
            return
    raise RuntimeError("idle threads keep spinning, so turns would not be fair: is OMP_WAIT_POLICY set to active?")

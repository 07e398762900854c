"""Races the runners on one model, and sums up over models."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks import host, metrics, models, tensors, worker
from benchmarks.contestant import Contestant
from benchmarks.runners import Job

TURN_SECONDS = 0.25


@dataclass
class Result:
    model: str
    runner: str
    failure: str | None = None
    round_seconds: list[float] = field(default_factory=list)
    seconds: float | None = None
    speed: float | None = None
    scaling: float | None = None  # speed over the same runner's on one thread
    first_call_seconds: float | None = None
    conversion_seconds: float | None = None
    conversion_reused: bool = False
    peak_memory_bytes: int | None = None
    error: float | None = None
    details: dict = field(default_factory=dict)


def choose_reference(runners: list[str]) -> str:
    return next((name for name in ("openvino", "eager") if name in runners), runners[0])


def race(
    jobs: list[Job], rounds: int, cache: Path, progress: Callable[[str], None], scaling: bool = False
) -> list[Result]:
    """All jobs are on the same model. With `scaling`, each also takes turns on one thread, in the same rounds."""
    model, singles = jobs[0].model, [replace(job, threads=1) for job in jobs if scaling]
    progress(f"{model}: loading")
    inputs, expected = eager_answer(model, jobs[0].batch)
    with ExitStack() as stack:
        contestants = [stack.enter_context(Contestant(job)) for job in jobs + singles]
        # One at a time, so that each first call has the machine to itself.
        for contestant in contestants:
            progress(f"{model}: starting {contestant.job.runner}")
            contestant.start(inputs, cache)
            contestant.ask(worker.expect, expected)

        progress(f"{model}: {rounds} rounds")
        times = {contestant: [] for contestant in contestants}
        for index in range(rounds):
            first = index % len(contestants)
            for contestant in contestants[first:] + contestants[:first]:
                times[contestant].append(contestant.ask(worker.take_turn, TURN_SECONDS))
        finished = [_result(each, times[each], inputs, expected) for each in contestants]

    results = {result.runner: result for result in finished[: len(jobs)]}
    for result, single in zip(finished, finished[len(jobs) :]):
        result.failure = result.failure or (single.failure and f"on one thread: {single.failure}")
        if not result.failure:
            result.scaling = metrics.speed_over(single.round_seconds, result.round_seconds)
    reference = results[choose_reference(list(results))]
    for result in results.values():
        if not (result.failure or reference.failure):
            result.speed = metrics.speed_over(reference.round_seconds, result.round_seconds)
    return list(results.values())


def geometric_means(results: list[Result]) -> dict[str, float | None]:
    """A runner that lacks any model has no mean: one over the rest would flatter it."""
    speeds: dict[str, list] = {}
    for result in results:
        speeds.setdefault(result.runner, []).append(result.speed)
    return {runner: None if None in each else statistics.geometric_mean(each) for runner, each in speeds.items()}


def eager_answer(name: str, batch: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    model, args, kwargs = models.load(name, batch)
    with torch.inference_mode():
        return tensors.to_arrays((args, kwargs)), tensors.to_arrays(model(*args, **kwargs))


def _result(contestant: Contestant, times: list[float], inputs: list[np.ndarray], expected: list[np.ndarray]) -> Result:
    # Memory comes first, before the questions about what ran can add to it.
    peak_memory_bytes = contestant.ask(host.peak_memory_bytes)
    outputs = contestant.ask(worker.answer, inputs)
    details = contestant.ask(worker.details)
    job, conversion = contestant.job, contestant.conversion
    if contestant.failure:
        return Result(job.model, job.runner, contestant.failure)
    try:
        error = metrics.require_right("the last call", outputs, expected, metrics.ERROR_BOUNDS[job.dtype])
    except metrics.WrongAnswer as wrong:
        return Result(job.model, job.runner, f"WrongAnswer: {wrong}", error=metrics.relative_error(outputs, expected))
    return Result(
        job.model,
        job.runner,
        round_seconds=times,
        seconds=statistics.median(times),
        first_call_seconds=contestant.first_call_seconds,
        conversion_seconds=conversion.seconds if conversion else None,
        conversion_reused=bool(conversion and conversion.reused),
        peak_memory_bytes=peak_memory_bytes,
        error=error,
        details=details,
    )

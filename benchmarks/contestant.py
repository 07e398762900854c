"""The outside of a contestant's process."""

import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks import conversion, process, worker
from benchmarks.converters import CONVERTERS
from benchmarks.runners import Job


class Contestant:
    """One runner on one model. After a failure it sits out, with the cause in `failure`, so that the rest go on."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.failure: str | None = None
        self.conversion: conversion.Conversion | None = None
        self.first_call_seconds: float | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="torchweld-benchmark-"))
        self._process = self._resources.enter_context(process.spawn())
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def start(self, inputs: list[np.ndarray], cache: Path) -> None:
        job = self.job
        if job.runner in CONVERTERS:
            self.conversion = self._attempt(
                lambda: conversion.convert(job.runner, job.model, job.dtype, cache, job.batch)
            )
            job = replace(job, converted=self.conversion and self.conversion.folder)
        seconds = self.ask(worker.start, job, inputs, self._scratch)
        if seconds is not None:
            self.first_call_seconds = seconds + (self.conversion.seconds if self.conversion else 0)

    def ask(self, function: Callable, *args: object) -> Any:
        """`function(*args)` in the contestant's process, or None once it has failed."""
        return self._attempt(lambda: self._process.submit(function, *args).result())

    def _attempt(self, action: Callable[[], Any]) -> Any:
        if self.failure is None:
            try:
                return action()
            except Exception as error:
                traceback.print_exc()
                self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
        return None

"""What the costs share: fresh processes, and the figures that come back from them."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks import process, source

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: str = ""


@dataclass(frozen=True)
class Fresh:
    """Runs a function in a new process, with an empty kernel cache and gradients off."""

    threads: int
    source: Path | None = None  # of torchweld, in place of the one on the path

    def __call__(self, function: Callable[..., _Result], *args: object) -> _Result:
        with tempfile.TemporaryDirectory() as cache, process.spawn() as child:
            child.submit(self._set_up, cache).result()
            return child.submit(function, *args).result()

    def _set_up(self, cache: str) -> None:
        os.environ["TORCHWELD_CACHE"] = cache
        if self.source:
            source.use(self.source)
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)

"""One module a contestant. Each is imported only in that contestant's process, so that its memory is its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# The name of each runner, with the package that it needs.
RUNNERS = {
    "eager": "torch",
    "inductor": "torch",
    "autotuned": "torch",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "zentorch": "zentorch",
    "torchweld": "torchweld",
}
PEERS = ("inductor", "autotuned", "onnxruntime", "openvino", "zentorch")


@dataclass(frozen=True)
class Job:
    runner: str
    model: str
    dtype: str
    threads: int
    batch: int = 1
    # The folder of the converted model, for runners that need one.
    converted: Path | None = None
    # How many of the calibration batches torchweld takes, if not all.
    calibration_batches: int | None = None


class BaseRunner:
    """The constructor does what is not timed, such as loading the torch model."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def compile(self) -> None:
        """The work before the first call, which is timed with it."""

    def bind(self, inputs: list[np.ndarray]) -> Callable[[], object]:
        """One inference on `inputs`. Nothing else is inside the timed call."""
        raise NotImplementedError

    def to_arrays(self, outputs: object) -> list[np.ndarray]:
        return [np.array(output) for output in outputs]

    def details(self) -> dict:
        """What really ran: at least `precision`."""
        raise NotImplementedError

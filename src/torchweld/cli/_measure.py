"""Speed and error against eager."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch

# On the relative L2 error. Each is far above what rounding costs, and zeros give 1.
ERROR_BOUNDS = {"fp32": 5e-4, "bf16": 0.1, "int8": 0.5, "int4": 0.7}
_TURN_SECONDS = 0.1


def time_turn(call: Callable[[], object]) -> tuple[float, list[torch.Tensor]]:
    """The median seconds of a call over one short turn, and the last call's answer."""
    output = call()  # Refills the caches that the other side emptied.
    times: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        del output  # Freeing a result is part of a call's cost.
        output = call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), snapshot(output)


def snapshot(output: object) -> list[torch.Tensor]:
    """Copies of the tensors in a model's output, which later calls cannot change."""
    return [tensor.detach().clone() for tensor in _tensors(output)]


def relative_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float | None:
    """The relative L2 error of the worst output, or None when there is no tensor to compare."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return math.inf
    return max(map(_error, actual, expected), default=None)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    # Masked logits are -inf by design, so non-finite values must match instead of being subtracted.
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True) or not actual[finite].isfinite().all():
        return math.inf
    difference = (actual[finite] - expected[finite]).norm()
    return float(difference / expected[finite].norm()) if difference else 0.0


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)

"""Moves values between torch and the plain arrays that pass between processes."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch

from benchmarks import metrics


def leaves(value: object) -> list[torch.Tensor]:
    """The tensors in a nest of tuples, lists and mappings, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, tuple | list) else []


def to_arrays(value: object) -> list[np.ndarray]:
    # NumPy has no bf16.
    return [(leaf.float() if leaf.is_floating_point() else leaf).numpy(force=True).copy() for leaf in leaves(value)]


def to_arguments(tensors: Iterable[torch.Tensor], keywords: list[str]) -> tuple[tuple, dict]:
    """Undoes `leaves((args, kwargs))`."""
    tensors = tuple(tensors)
    positional = len(tensors) - len(keywords)
    return tensors[:positional], dict(zip(keywords, tensors[positional:]))


def require_right(what: str, actual: object, expected: object, precision: str = "fp32") -> float:
    """The error of a nest of tensors. Raises `WrongAnswer` if it is over the precision's bound."""
    return metrics.require_right(what, to_arrays(actual), to_arrays(expected), metrics.ERROR_BOUNDS[precision])


class Recorded:
    """A call that keeps its latest result, so that the last timed one can be checked."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self.last: object = None

    def __call__(self) -> object:
        self.last = None  # so that the call can use that memory again, as it would without the record
        self.last = result = self._call()
        return result

"""Moves values between torch and the plain arrays that pass between processes."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch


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

"""Tensors' version counters, and autograd's check of saved tensors for those that autograd does not hold."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .. import _torch


def version_of(tensor: torch.Tensor) -> int | None:
    """An inference tensor counts no writes."""
    return None if tensor.is_inference() else _torch.version_of(tensor)


class SavedVersions:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._versions = [(tensor, _torch.version_of(tensor)) for tensor in tensors if not tensor.is_inference()]

    def check(self) -> None:
        for tensor, version in self._versions:
            if _torch.version_of(tensor) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"{list(tensor.shape)} is at version {version_of(tensor)}; expected version {version} instead"
                )

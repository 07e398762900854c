"""How far one output is from another."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import torch

from .._torch import pytree

LARGE_ERROR = 0.1


class AccuracyWarning(UserWarning):
    """Lower precision has moved the answers far from fp32's."""


def _floats(output: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def relative_error(pairs: Iterable[tuple[object, object]]) -> float:
    """The relative L2 error of the worst floating-point output, over all (reference, output) pairs."""
    missed: dict[int, float] = {}
    whole: dict[int, float] = {}
    for reference, output in pairs:
        for index, (want, got) in enumerate(zip(_floats(reference), _floats(output))):
            if want.shape != got.shape:
                return math.inf
            finite, want, got = want.isfinite(), want.detach().double(), got.detach().double()
            missed[index] = missed.get(index, 0.0) + (got - want)[finite].square().sum().nan_to_num(math.inf).item()
            whole[index] = whole.get(index, 0.0) + want[finite].square().sum().item()
    errors = (math.sqrt(missed[at] / whole[at]) if whole[at] else math.inf for at in missed if missed[at])
    return max(errors, default=0.0)


def warn_if_large(error: float, where: str) -> None:
    if error > LARGE_ERROR:
        warnings.warn(
            f"lower precision gives a relative error of {error:.2g} {where}: "
            "max_error=, with calibration=, keeps the most sensitive layers in fp32",
            AccuracyWarning,
            stacklevel=4,
        )

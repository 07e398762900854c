"""A model's measured error, from the figures that belong to its present weights."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from .._quant.accuracy import Accuracy, Figure
from .clone import ModuleTree
from .compiled import Compiled
from .error_meter import stamps_of
from .forward import forwards_of


def accuracies_of(fast: nn.Module) -> list[Accuracy]:
    """One, unless the model was put together from optimized parts."""
    return list(dict.fromkeys(filter(None, (each.settings.accuracy for each in forwards_of(fast).values()))))


def _compiled_of(fast: nn.Module) -> list[Compiled]:
    return [each for forward in forwards_of(fast).values() for each in forward.all_compiled() if each.meter]


def _tensors_of(fast: nn.Module, compiled: Iterable[Compiled]) -> dict[int, torch.Tensor]:
    found = [tensor for each in compiled for tensor in each.found_tensors()]
    return {id(tensor): tensor for tensor in (*ModuleTree(fast).tensors, *found)}


def adopt(fast: nn.Module, figure: Figure) -> None:
    """Calibration's figure stands for the graphs that it ran, until a weight changes."""
    compiled = _compiled_of(fast)
    used = {key for each in compiled for variant in each.variants for key in variant.weight_ids}
    stamps = stamps_of(tensor for key, tensor in _tensors_of(fast, compiled).items() if key in used)
    for meter in filter(None, (each.meter for each in compiled)):
        meter.figure, meter.stamps = figure, stamps
    for accuracy in accuracies_of(fast):
        accuracy.usual = figure.error


def figure_of(fast: nn.Module) -> Figure | None:
    """The worst over the model's graphs."""
    compiled = _compiled_of(fast)
    meters = [each.meter for each in compiled if each.meter]
    wanted = {key for meter in meters for key in meter.stamps}
    now = stamps_of(tensor for key, tensor in _tensors_of(fast, compiled).items() if key in wanted) if wanted else {}
    measured = max(filter(None, (meter.figure_for(now) for meter in meters)), default=None)
    # A file that only generates has no meter.
    return measured or max(filter(None, (each.saved_figure for each in forwards_of(fast).values())), default=None)

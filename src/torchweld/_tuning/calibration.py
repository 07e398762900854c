"""Runs a model on the user's data, and makes a recipe of what the observers saw."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._frontend.forward import forwards_of
from .._quant.files import RecipeError
from .._quant.observers import Observations, Watched
from .._quant.recipe import Layer, Recipe
from .._settings import Settings
from .._torch import pytree
from .samples import Sample, copied, samples_of


def retarget(fast: nn.Module, settings: Settings) -> None:
    for forward in forwards_of(fast).values():
        forward.retarget(settings)


def _samples(batches: Iterable[Any]) -> Iterator[Sample]:
    for index, sample in enumerate(samples_of(batches, "calibration", "Calibrating")):
        if any(isinstance(leaf, torch.Tensor) and leaf.isnan().any() for leaf in pytree.tree_leaves(sample)):
            raise ValueError(f"calibration batch {index} holds NaN")
        yield sample


def _rounded(values: torch.Tensor) -> tuple[float, ...]:
    """To the digits that a person would read. The recipe in memory and the one in a file are then the same."""
    return tuple(float(f"{value:.5g}") for value in values.tolist())


def _layer(watched: Watched, precision: str) -> Layer:
    low, high = watched.observer.range()
    scaling = "per_token" if watched.is_linear else "static"
    return Layer(precision, scaling, watched.weight_shape, *map(_rounded, (low, high, watched.observer.mean())))


def _fingerprint(model: nn.Module) -> dict[str, Any]:
    return {"class": type(model).__name__, "parameters": sum(parameter.numel() for parameter in model.parameters())}


def calibrate(
    fast: nn.Module, settings: Settings, batches: Iterable[Any], observer: str, keep: int | None
) -> tuple[Recipe, list[Sample]]:
    """Also gives the first `keep` batches, or all, for measuring the error."""
    observations, kept = Observations(observer), []
    retarget(fast, replace(settings, observations=observations, accuracy=None, engine="auto"))
    for index, sample in enumerate(_samples(batches)):
        try:
            reference = sample.run(fast)
        except Exception as error:
            error.add_note(f"This was calibration batch {index}. A tuple or a list is passed as arguments, labels too.")
            raise
        if keep is None or index < keep:
            kept.append(Sample(copied(sample.args), copied(sample.kwargs), reference))
    if not kept:
        raise ValueError("the calibration set is empty")
    if not observations.layers and settings.isa:
        cause = "it is in train mode: call .eval() first" if fast.training else "see explain(optimize(model))"
        raise ValueError(f"calibration met no linear or convolution layer that could be compiled ({cause})")
    precision = "int8" if settings.dtype == torch.int8 else "bf16"
    return Recipe(
        {path: _layer(seen, precision) for path, seen in observations.layers.items()}, _fingerprint(fast)
    ), kept


def check_recipe(recipe: Recipe, model: nn.Module) -> None:
    made_for, mine = recipe._fingerprint, _fingerprint(model)
    prefix = f"{recipe._origin} is for another model ({made_for['class']}):"
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, layer in recipe._layers.items():
        module = modules.get(name, modules.get(name.rpartition("#")[0]) if "#" in name else None)
        if module is None:
            raise RecipeError(f"{prefix} this {mine['class']} has no module {name!r}")
        shape, channels = _layer_sizes(module) or (layer.weight_shape, len(layer.low))
        if (shape, channels) != (layer.weight_shape, len(layer.low)):
            raise RecipeError(
                f"{prefix} layer {name!r} has a weight of {shape} and {channels} input channels here, "
                f"not {layer.weight_shape} and {len(layer.low)}"
            )
    if made_for["parameters"] != mine["parameters"]:
        raise RecipeError(f"{prefix} it had {made_for['parameters']} parameters, and this one has {mine['parameters']}")


def _layer_sizes(module: nn.Module) -> tuple[tuple[int, ...], int] | None:
    """The weight's shape as a recipe has it, and the input's channels, for torch's own layers."""
    if type(module) is nn.Linear:
        return (module.out_features, module.in_features), module.in_features
    if isinstance(module, _torch.ConvNd) and type(module).__module__.startswith("torch."):
        return (module.out_channels, module.in_channels // module.groups, *module.kernel_size), module.in_channels
    return None

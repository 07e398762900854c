"""Runs a model on the user's data, and makes a recipe of what the observers saw."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from .. import _torch
from .._frontend.forward import forwards_of
from .._passes.choices import GROUPED
from .._plan.running import plain_torch
from .._progress import counting
from .._quant.compensation import compensated, error_shares
from .._quant.correlations import MOST_DIRECTIONS
from .._quant.files import RecipeError
from .._quant.observers import Observations, Watched
from .._quant.recipe import DTYPES, INT4, Layer, Recipe, Rounded
from .._quant.rounding import checksum_of
from .._settings import Settings
from .._torch import pytree
from .samples import Sample, copied, samples_of

_MOST_LOADINGS = 64 << 20  # in all, so that a recipe stays well within its limit
_CHEAP_SHARE = 0.02  # of a model's products


def retarget(fast: nn.Module, settings: Settings) -> None:
    for forward in forwards_of(fast).values():
        forward.retarget(settings)


def _samples(fast: nn.Module, batches: Iterable[object]) -> Iterator[Sample]:
    for index, sample in enumerate(samples_of(fast, batches, "calibration", "Calibrating")):
        if any(isinstance(leaf, torch.Tensor) and leaf.isnan().any() for leaf in pytree.tree_leaves(sample)):
            raise ValueError(f"calibration batch {index} holds NaN")
        yield sample


def _rounded(values: torch.Tensor) -> tuple[float, ...]:
    """To the digits that a person would read. The recipe in memory and the one in a file are then the same."""
    return tuple(float(f"{value:.5g}") for value in values.tolist())


def _layer(watched: Watched, precision: str, evidence: int) -> Layer:
    low, high = watched.observer.range()
    scaling = "static" if not watched.is_linear else GROUPED if precision == "int4" else "per_token"
    if precision == "int4" and (watched.is_head or not watched.is_linear):
        precision = "int8"
    mean, count = watched.observer.mean(), 0 if watched.is_linear or precision != "int8" else evidence
    return Layer(precision, scaling, watched.weight_shape, _rounded(low), _rounded(high), _rounded(mean), count=count)


def fingerprint(model: nn.Module) -> dict[str, object]:
    return {"class": type(model).__name__, "parameters": sum(parameter.numel() for parameter in model.parameters())}


class Calibration(NamedTuple):
    recipe: Recipe
    samples: list[Sample]  # for measuring the error
    suspects: list[str]  # layers that often cause much of int8's error, and that cost little in bf16


def _suspects(observations: Observations) -> list[str]:
    """A whole image passes through a stem's few channels, so every later layer carries their rounding errors."""
    paths = [path for path in observations.layers if path in observations.after_stem]
    return paths if observations.share_of_work(paths) <= _CHEAP_SHARE else []


def calibrate(
    fast: nn.Module, settings: Settings, batches: Iterable[object], observer: str, keep: int | None
) -> Calibration:
    """It keeps the first `keep` batches, or all."""
    observations = observations_for(settings.dtype, observer)
    kept = []
    retarget(fast, replace(settings, observations=observations, accuracy=None, engine="auto"))
    for index, sample in enumerate(_samples(fast, batches)):
        try:
            reference = sample.run(fast)
        except Exception as error:
            error.add_note(f"This was calibration batch {index}. A tuple or a list is passed as arguments, labels too.")
            raise
        if keep is None or index < keep:
            kept.append(Sample(copied(sample.args), copied(sample.kwargs), reference))
    if not kept:
        raise ValueError("the calibration set is empty")
    suspects = _suspects(observations) if settings.dtype == torch.int8 else []
    return Calibration(recipe_from(fast, settings, observations), kept, suspects)


def observations_for(dtype: torch.dtype | None, observer: str) -> Observations:
    return Observations(observer, wants_moments=dtype == INT4, wants_rows=dtype == torch.int8)


def recipe_from(fast: nn.Module, settings: Settings, observations: Observations) -> Recipe:
    if not observations.layers and settings.isa:
        cause = "it is in train mode: call .eval() first" if fast.training else "see explain(optimize(model))"
        raise ValueError(f"calibration met no linear or convolution layer that could be compiled ({cause})")
    precision = next(name for name, dtype in DTYPES.items() if dtype == settings.dtype)
    layers = {path: _layer(seen, precision, observations.evidence[path]) for path, seen in observations.layers.items()}
    for path, shape, rounded in _compensated(observations, settings):
        if path in layers and layers[path].weight_shape == shape:
            layers[path] = replace(layers[path], rounded=rounded)
    _add_correlations(layers, observations)
    return Recipe(layers, fingerprint(fast))


def _add_correlations(layers: dict[str, Layer], observations: Observations) -> None:
    channels = sum(len(layer.low) for layer in layers.values())
    most = min(MOST_DIRECTIONS, _MOST_LOADINGS // max(channels, 1))
    for paths in counting(list(observations.rows), "Finding correlations"):
        with plain_torch():
            deviation, loadings = observations.rows.pop(paths).correlations(most)
        for path in paths:
            if loadings and path in layers and len(layers[path].low) == len(deviation):
                layers[path] = replace(layers[path], deviation=_rounded(deviation), loadings=loadings)


def _compensated(observations: Observations, settings: Settings) -> Iterator[tuple[str, torch.Size, Rounded]]:
    """The moments are large, so each goes as soon as it has served."""
    for paths in counting(list(observations.moments), "Rounding weights"):
        total, weights = observations.moments.pop(paths)
        with plain_torch():
            shares = error_shares(total)
            if shares is None or settings.isa is None:
                continue
            together = compensated(torch.cat(list(weights)), shares, settings.isa).split([len(w) for w in weights])
            rounded = [Rounded(checksum_of(weight), rows.clone()) for weight, rows in zip(weights, together)]
        yield from zip(paths, (weight.shape for weight in weights), rounded)


def check_recipe(recipe: Recipe, model: nn.Module) -> None:
    made_for, mine = recipe._fingerprint, fingerprint(model)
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

"""`prepare` gives a model whose calls calibrate it, and `convert` quantizes that."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..._passes.choices import GROUPED
from ..._quant.files import RecipeError
from ..._quant.observers import Observations
from ..._quant.recipe import INT4, Recipe
from ..._tuning.calibration import check_recipe, fingerprint, observations_for, recipe_from, retarget
from ..._tuning.samples import Sample
from .._models import IpexSettings, Method, Model, compiled, forward_of, settings_for
from .._traced import sample_of
from ._configs import Config, Scheme, scheme_of

Path = str | os.PathLike[str]


@dataclass
class Calibration:
    scheme: Scheme
    dtype: torch.dtype | None  # of an earlier `optimize`
    recipe: Recipe | None = None  # once it was asked for
    values: int = 0  # that had been observed by then


@dataclass(frozen=True, eq=False)
class _PreparedSettings(IpexSettings):
    calibration: Calibration | None = None


def prepared_settings(model: object) -> tuple[_PreparedSettings, Calibration] | None:
    forward = forward_of(model)
    if forward and isinstance(forward.settings, _PreparedSettings) and forward.settings.calibration:
        return forward.settings, forward.settings.calibration
    return None


def _required(model: object) -> tuple[_PreparedSettings, Calibration]:
    if found := prepared_settings(model):
        return found
    raise TypeError(f"expected a model from ipex.quantization.prepare or autotune, not this {type(model).__name__}")


def prepare(
    model: Model,
    configure: Config,
    example_inputs: object = None,
    inplace: bool = False,
    bn_folding: bool = True,
    example_kwarg_inputs: Mapping[str, object] | None = None,
) -> Model:
    """A model in eval mode that gives fp32's answers, and learns its layers' ranges from each call."""
    if isinstance(example_inputs, Mapping) and example_kwarg_inputs is None:
        example_inputs, example_kwarg_inputs = None, example_inputs
    has_example = example_inputs is not None or example_kwarg_inputs is not None
    example = sample_of(example_inputs, example_kwarg_inputs) if has_example else None
    return prepare_for(model, scheme_of(configure), example, inplace)


def prepare_for(model: Model, scheme: Scheme, example: Sample | None, inplace: bool) -> Model:
    earlier = forward_of(model)
    observations = observations_for(scheme.weights, scheme.observer) if scheme.observer else Observations("min_max")
    settings = _PreparedSettings(
        settings_for(None).isa,
        observations=observations if scheme.needs_calls else None,
        example=example,
        calibration=Calibration(scheme, torch.bfloat16 if earlier and earlier.settings.takes_bf16 else None),
    )
    prepared = compiled(model, settings, inplace).eval()
    for function in (save_qconf_summary, load_qconf_summary):
        vars(prepared)[function.__name__] = Method(function, prepared)
    return prepared


def recipe_of(prepared: nn.Module) -> Recipe | None:
    """None if every linear layer is rounded in groups, for which nothing needs to be known."""
    settings, calibration = _required(prepared)
    scheme, observations = calibration.scheme, settings.observations
    if not observations or not settings.isa or (calibration.recipe and calibration.values == observations.count):
        return calibration.recipe
    if not observations.layers:
        _calibrate_on_example(prepared, settings.example, scheme)
    # Later calls may add to what was seen.
    recipe = recipe_from(prepared, replace(settings, dtype=scheme.weights), observations.copy())
    layers = dict(recipe._layers)
    for path, layer in layers.items():
        seen = observations.layers[path]
        if not scheme.takes(prepared, path) or not (scheme.observer or seen.is_linear):
            layers[path] = replace(layer, precision="fp32")
        elif not scheme.observer and scheme.weights != INT4:
            layers[path] = replace(layer, scaling=GROUPED)
    calibration.recipe, calibration.values = Recipe(layers, fingerprint(prepared)), observations.count
    return calibration.recipe


def _calibrate_on_example(prepared: nn.Module, example: object, scheme: Scheme) -> None:
    if not isinstance(example, Sample):
        raise ValueError("the prepared model has not been called: call it on calibration data, or load_qconf_summary")
    if scheme.observer:
        warnings.warn("the prepared model was never called, so it is calibrated on its example alone", stacklevel=4)
    example.run(prepared)


def adopt(prepared: nn.Module, recipe: Recipe | None) -> None:
    """From now on, calls do not calibrate."""
    settings, calibration = _required(prepared)
    retarget(prepared, replace(settings, observations=None, recipe=None))
    calibration.recipe = recipe


def save_qconf_summary(prepared: nn.Module, qconf_summary: Path) -> None:
    """Writes a torchweld recipe."""
    (recipe_of(prepared) or Recipe({}, fingerprint(prepared))).save(qconf_summary)


def load_qconf_summary(prepared: nn.Module, qconf_summary: Path) -> None:
    adopt(prepared, read_summary(qconf_summary, prepared, _required(prepared)[1].scheme))


def read_summary(path: Path, model: nn.Module, scheme: Scheme) -> Recipe | None:
    try:
        recipe = Recipe.load(path)
    except RecipeError as error:
        error.add_note("A summary that IPEX itself wrote cannot be read: calibrate again, and save_qconf_summary.")
        raise
    check_recipe(recipe, model)
    if scheme._replace(is_tuned=False).needs_calls and not recipe.precisions:
        raise RecipeError(f"{os.fspath(path)} holds no calibration, which this configuration needs")
    return recipe if recipe.precisions else None


def quantized(
    model: Model,
    scheme: Scheme,
    recipe: Recipe | None,
    dtype: torch.dtype | None,
    inplace: bool,
    example: object = None,
) -> Model:
    return compiled(model, settings_for(dtype, scheme.weights, recipe, example), inplace).eval()


def convert(model: Model, inplace: bool = False) -> Model:
    """The prepared model, quantized."""
    settings, calibration = _required(model)
    return quantized(model, calibration.scheme, recipe_of(model), calibration.dtype, inplace, settings.example)

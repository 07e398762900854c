"""The recipe: each layer's precision, and what calibration saw of its input. docs/precision.md has the format."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .files import RecipeError, read_json, write_text

FORMAT, VERSION = "torchweld-recipe", 1
PRECISIONS = ("fp32", "bf16", "int8")
SCALINGS = ("static", "per_token")
_STATISTICS = ("low", "high", "mean")
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Layer:
    precision: str
    scaling: str
    weight_shape: tuple[int, ...]
    # For each channel of the input.
    low: tuple[float, ...] = dataclasses.field(repr=False)
    high: tuple[float, ...] = dataclasses.field(repr=False)
    mean: tuple[float, ...] = dataclasses.field(repr=False)


class Recipe:
    """The result of calibration. It holds no weights and nothing about the CPU."""

    def __init__(self, layers: Mapping[str, Layer], fingerprint: Mapping[str, Any]) -> None:
        self._layers, self._fingerprint = dict(layers), dict(fingerprint)
        self._origin = "the recipe"

    @property
    def precisions(self) -> dict[str, str]:
        """Each layer's precision, by module path."""
        return {path: layer.precision for path, layer in self._layers.items()}

    def with_precisions(self, precisions: Mapping[str, str]) -> Recipe:
        """A copy in which these layers run in "fp32", "bf16" or "int8"."""
        layers = dict(self._layers)
        for path, precision in precisions.items():
            if path not in layers:
                raise RecipeError(f"{self._origin} has no layer {path!r}")
            layers[path] = dataclasses.replace(
                layers[path], precision=_choice(precision, PRECISIONS, f"layer {path!r}")
            )
        return Recipe(layers, self._fingerprint)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. An older file at the path stays whole until the new one is."""
        text = json.dumps(document_of(self), indent=2)
        # Each list of numbers goes on one line, so that a person can find the settings between them.
        write_text(path, re.sub(r"\[\n[-+\d.e,\s]*\]", lambda found: "".join(found[0].split()), text))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Recipe:
        try:
            recipe = parse_recipe(read_json(path))
        except RecipeError as error:
            raise RecipeError(f"recipe {os.fspath(path)}: {error}") from None
        recipe._origin = f"recipe {os.fspath(path)}"
        return recipe

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self._layers, self._fingerprint) == (other._layers, other._fingerprint)

    def __repr__(self) -> str:
        used = list(self.precisions.values())
        return f"Recipe({', '.join(f'{used.count(name)} layers in {name}' for name in PRECISIONS if name in used)})"


def document_of(recipe: Recipe) -> dict[str, Any]:
    layers = {name: vars(layer) for name, layer in recipe._layers.items()}
    return {"format": FORMAT, "version": VERSION, "model": recipe._fingerprint, "layers": layers}


def _fields(value: Any, names: tuple[str, ...], where: str) -> list[Any]:
    if not isinstance(value, dict):
        raise RecipeError(f"{where} must be an object")
    for name in (*value, *names):
        if name not in names or name not in value:
            raise RecipeError(f"{where} {'lacks the' if name in names else 'has an unknown'} field {name!r}")
    return [value[name] for name in names]


def _choice(value: Any, choices: tuple[str, ...], where: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RecipeError(f"{where} has {value!r}, not one of {', '.join(choices)}")
    return value


def _numbers(value: Any, where: str) -> tuple[Any, ...]:
    if not isinstance(value, list) or not value:
        raise RecipeError(f"{where} must be a list of numbers")
    for number in value:
        if type(number) not in (int, float) or not abs(number) < _FLOAT32_MAX:
            raise RecipeError(f"{where} holds {number!r}, which is not a finite number")
    return tuple(value)


def parse_recipe(document: Any) -> Recipe:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise RecipeError(f'it is not a recipe: "format" must be "{FORMAT}"')
    if document.get("version") != VERSION:
        raise RecipeError(f"it has version {document.get('version')!r}, and this torchweld reads version {VERSION}")
    _, _, model, layers = _fields(document, ("format", "version", "model", "layers"), "the file")
    _fields(model, ("class", "parameters"), '"model"')
    if not isinstance(layers, dict):
        raise RecipeError('"layers" must be an object')
    return Recipe({path: _parse_layer(layer, f"layer {path!r}") for path, layer in layers.items()}, model)


def _parse_layer(layer: Any, where: str) -> Layer:
    precision, scaling, shape, *lists = _fields(layer, ("precision", "scaling", "weight_shape", *_STATISTICS), where)
    low, high, mean = (_numbers(values, f"{name!r} of {where}") for values, name in zip(lists, _STATISTICS))
    if not len(low) == len(high) == len(mean):
        raise RecipeError(f"{where} must have as many numbers in 'low' as in 'high' and 'mean'")
    if any(least > most for least, most in zip(low, high)):
        raise RecipeError(f"{where} has a 'low' above its 'high'")
    sizes = tuple(map(math.floor, _numbers(shape, f"'weight_shape' of {where}")))
    return Layer(_choice(precision, PRECISIONS, where), _choice(scaling, SCALINGS, where), sizes, low, high, mean)

"""The recipe: each layer's precision, and what calibration saw of its input. docs/precision.md has the format."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from .._codegen import formats
from .correlations import MOST_DIRECTIONS
from .files import RecipeError, read_json, read_tensors, write_tensors, write_text

FORMAT, VERSION = "torchweld-recipe", 2
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
DTYPES = {"fp32": None, "bf16": torch.bfloat16, "int8": torch.int8, "int4": INT4}  # as `optimize` takes them
PRECISIONS = tuple(DTYPES)
SCALINGS = ("static", "per_token", "grouped")
_STATISTICS = ("low", "high", "mean")
_OPTIONAL = ("count", "deviation", "loadings")
_LOADINGS = "{} loadings"
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Rounded:
    """A weight in int4 whose errors calibration has compensated. It stands only for the weight with this checksum."""

    checksum: str
    rows: torch.Tensor = dataclasses.field(repr=False, compare=False)


ReadRows: TypeAlias = Callable[[str, tuple[int, int]], torch.Tensor]  # by a layer's path, and the rows' shape


@dataclass(frozen=True)
class Layer:
    precision: str
    scaling: str
    weight_shape: tuple[int, ...]
    # For each channel of the input.
    low: tuple[float, ...] = dataclasses.field(repr=False)
    high: tuple[float, ...] = dataclasses.field(repr=False)
    mean: tuple[float, ...] = dataclasses.field(repr=False)
    rounded: Rounded | None = None
    count: int = 0  # of the values that gave each range, in a convolution
    # Of a linear layer, as in `correlations.py`.
    deviation: tuple[float, ...] = dataclasses.field(default=(), repr=False)
    loadings: bytes = dataclasses.field(default=b"", repr=False)

    @property
    def has_ceiling(self) -> bool:
        """Channels that share their greatest value have met a bound, such as ReLU6's."""
        return self.high.count(max(self.high)) > 1


class Recipe:
    """The result of calibration. It holds nothing about the CPU, and weights only of layers in int4."""

    def __init__(self, layers: Mapping[str, Layer], fingerprint: Mapping[str, object]) -> None:
        self._layers, self._fingerprint = dict(layers), dict(fingerprint)
        self._origin = "the recipe"

    @property
    def precisions(self) -> dict[str, str]:
        """Each layer's precision, by module path."""
        return {path: layer.precision for path, layer in self._layers.items()}

    def with_precisions(self, precisions: Mapping[str, str]) -> Recipe:
        """A copy in which these layers run in "fp32", "bf16", "int8" or "int4"."""
        layers = dict(self._layers)
        for path, precision in precisions.items():
            if path not in layers:
                raise RecipeError(f"{self._origin} has no layer {path!r}")
            layers[path] = dataclasses.replace(
                layers[path], precision=_choice(precision, PRECISIONS, f"layer {path!r}")
            )
        return Recipe(layers, self._fingerprint)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON. An older file at the path stays whole until the new one is.

        Weights in int4 go to a file beside it, which is named after their contents.
        """
        document, rows = document_of(self), rows_of(self)
        if rows:
            document["weights"] = write_tensors(path, rows)
        text = json.dumps(document, indent=2)
        # Each list of numbers goes on one line, so that a person can find the settings between them.
        write_text(path, re.sub(r"\[\n[-+\d.e,\s]*\]", lambda found: "".join(found[0].split()), text))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Recipe:
        try:
            document = read_json(path)
            name = document.pop("weights", None) if isinstance(document, dict) else None
            recipe = parse_recipe(document, functools.partial(_rows_among, read_tensors(path, name) if name else {}))
        except RecipeError as error:
            raise RecipeError(f"recipe {os.fspath(path)}: {error}") from None
        recipe._origin = f"recipe {os.fspath(path)}"
        return recipe

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and (self._layers, self._fingerprint) == (other._layers, other._fingerprint)

    def __repr__(self) -> str:
        used = list(self.precisions.values())
        return f"Recipe({', '.join(f'{used.count(name)} layers in {name}' for name in PRECISIONS if name in used)})"


def document_of(recipe: Recipe, with_loadings: bool = True) -> dict[str, Any]:
    """Without the rounded weights. It has the oldest version that can hold it."""
    layers = {name: dict(vars(layer)) for name, layer in recipe._layers.items()}
    for fields in layers.values():
        loadings = fields["loadings"]
        fields["loadings"] = base64.b64encode(loadings).decode() if with_loadings else len(loadings)
        for name in [name for name in _OPTIONAL if not fields[name]]:
            del fields[name]
        if rounded := fields.pop("rounded"):
            fields["rounded_for"] = rounded.checksum
    is_first = all(each.precision != "int4" and each.scaling != "grouped" for each in recipe._layers.values())
    has_more = rows_of(recipe) or any(name in fields for fields in layers.values() for name in _OPTIONAL)
    version = 1 if is_first and not has_more else VERSION
    return {"format": FORMAT, "version": version, "model": recipe._fingerprint, "layers": layers}


def rows_of(recipe: Recipe) -> dict[str, torch.Tensor]:
    return {path: layer.rounded.rows for path, layer in recipe._layers.items() if layer.rounded}


def loadings_of(recipe: Recipe) -> dict[str, torch.Tensor]:
    """For a document that has only their sizes, each as one row of lanes."""
    return {
        _LOADINGS.format(path): torch.frombuffer(bytearray(layer.loadings), dtype=torch.int32)[None]
        for path, layer in recipe._layers.items()
        if layer.loadings
    }


def _rows_among(tensors: Mapping[str, torch.Tensor], path: str, shape: tuple[int, int]) -> torch.Tensor:
    rows = tensors.get(path)
    if rows is None or (rows.shape, rows.dtype) != (shape, torch.int32):
        raise RecipeError(f'its "weights" lack those of layer {path!r}')
    return rows


def _fields(value: object, names: tuple[str, ...], where: str) -> list[Any]:
    if not isinstance(value, dict):
        raise RecipeError(f"{where} must be an object")
    for name in (*value, *names):
        if name not in names or name not in value:
            raise RecipeError(f"{where} {'lacks the' if name in names else 'has an unknown'} field {name!r}")
    return [value[name] for name in names]


def _choice(value: object, choices: tuple[str, ...], where: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise RecipeError(f"{where} has {value!r}, not one of {', '.join(choices)}")
    return value


def _numbers(value: object, where: str) -> tuple[Any, ...]:
    if not isinstance(value, list) or not value:
        raise RecipeError(f"{where} must be a list of numbers")
    for number in value:
        if type(number) not in (int, float) or not abs(number) < _FLOAT32_MAX:
            raise RecipeError(f"{where} holds {number!r}, which is not a finite number")
    return tuple(value)


def parse_recipe(document: object, read_rows: ReadRows) -> Recipe:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise RecipeError(f'it is not a recipe: "format" must be "{FORMAT}"')
    if document.get("version") not in (1, VERSION):
        raise RecipeError(
            f"it has version {document.get('version')!r}, and this torchweld reads versions 1 to {VERSION}"
        )
    _, _, model, layers = _fields(document, ("format", "version", "model", "layers"), "the file")
    _fields(model, ("class", "parameters"), '"model"')
    if not isinstance(layers, dict):
        raise RecipeError('"layers" must be an object')
    return Recipe({path: _parse_layer(layer, path, read_rows) for path, layer in layers.items()}, model)


def _parse_layer(layer: object, path: str, read_rows: ReadRows) -> Layer:
    where, checksum = f"layer {path!r}", layer.pop("rounded_for", None) if isinstance(layer, dict) else None
    more = {name: layer.pop(name) for name in _OPTIONAL if name in layer} if isinstance(layer, dict) else {}
    precision, scaling, shape, *lists = _fields(layer, ("precision", "scaling", "weight_shape", *_STATISTICS), where)
    low, high, mean = (_numbers(values, f"{name!r} of {where}") for values, name in zip(lists, _STATISTICS))
    if not len(low) == len(high) == len(mean):
        raise RecipeError(f"{where} must have as many numbers in 'low' as in 'high' and 'mean'")
    if any(least > most for least, most in zip(low, high)):
        raise RecipeError(f"{where} has a 'low' above its 'high'")
    sizes = tuple(map(math.floor, _numbers(shape, f"'weight_shape' of {where}")))
    if checksum is not None and not (isinstance(checksum, str) and len(sizes) == 2 and min(sizes) > 0):
        raise RecipeError(f"{where} has a 'rounded_for' that is not the checksum of a linear layer's weight")
    rounded = Rounded(checksum, read_rows(path, (sizes[0], formats.INT4.row_lanes(sizes[1])))) if checksum else None
    choices = _choice(precision, PRECISIONS, where), _choice(scaling, SCALINGS, where)
    if type(size := more.get("loadings")) is int:
        more["loadings"] = base64.b64encode(read_rows(_LOADINGS.format(path), (1, size // 4)).numpy().tobytes())
    count = more.pop("count", 0)
    if type(count) is not int or count < 0:
        raise RecipeError(f"{where} has a 'count' that is not a whole number")
    return Layer(*choices, sizes, low, high, mean, rounded, count, *_correlations(more, len(low), where))


def _correlations(fields: dict[str, Any], channels: int, where: str) -> tuple[tuple[float, ...], bytes]:
    if not fields:
        return (), b""
    deviation, text = _fields(fields, ("deviation", "loadings"), where)
    try:
        loadings = base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise RecipeError(f"'loadings' of {where} is not base64") from None
    rank, rest = divmod(len(loadings), channels)
    if (
        len(_numbers(deviation, f"'deviation' of {where}")) != channels
        or rest
        or rank not in range(4, MOST_DIRECTIONS + 1, 4)
    ):
        raise RecipeError(
            f"{where} must have a 'deviation' and up to {MOST_DIRECTIONS} 'loadings', in fours, for each channel"
        )
    return tuple(deviation), loadings

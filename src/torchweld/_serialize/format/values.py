"""Python values as JSON: operators' arguments, a call's arguments and its results.

JSON's own values stand for themselves. Any other is an object with one key, which names its kind.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import limits
from .errors import ModelFileError, name, require, shown, typed, within
from .records import Record, Row

_DTYPES = "float64 float32 float16 bfloat16 complex64 complex128 int64 int32 int16 int8 uint8 bool"
DTYPES = {word: getattr(torch, word) for word in _DTYPES.split()}
_OPTIONS = "strided contiguous_format preserve_format channels_last channels_last_3d"
_CONSTANTS = {**DTYPES, **{word: getattr(torch, word) for word in _OPTIONS.split()}, "cpu": torch.device("cpu")}
_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.device)


def constant_name(value: object) -> str:
    word = str(value).removeprefix("torch.")
    require(word in _CONSTANTS, f"it uses {value}, which the format lacks")
    return word


def encode(value: Any, reference: Callable[[Any], Any] = lambda _: None) -> Any:
    """`reference` gives the JSON of a value that is kept elsewhere, such as a tensor, and None for any other."""

    def pairs(items: Any) -> list[Any]:
        return [[encode(key), encode(item, reference)] for key, item in items]

    kind = type(value)
    if kind in (type(None), bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if (referred := reference(value)) is not None:
        return referred
    if kind is complex:
        return {"complex": [encode(value.real), encode(value.imag)]}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind in _CONSTANT_TYPES:
        return {"torch": constant_name(value)}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        items = dict(value.items()) if isinstance(value, Mapping) else fields
        return {"record": [kind.__name__, pairs(items.items()), [field for field in fields if field not in items]]}
    if isinstance(value, Mapping):
        return {"ordered_dict" if isinstance(value, OrderedDict) else "dict": pairs(value.items())}
    if isinstance(value, tuple) and hasattr(value, "__match_args__"):
        return {"named_tuple": [kind.__name__, pairs(zip(value.__match_args__, value))]}
    if isinstance(value, (tuple, list)):
        listed = [encode(item, reference) for item in value]
        return listed if isinstance(value, list) else {"shape" if kind is torch.Size else "tuple": listed}
    raise ModelFileError(f"it takes or returns an object of type {kind.__name__}: use a tensor, a number or a string")


def decode(value: Any, references: Mapping[str, Callable[[Any], Any]], depth: int = 0) -> Any:
    """`references` has a function for each further kind that may stand here."""

    def inner(item: object) -> Any:
        return decode(item, references, depth + 1)

    def fields(pairs: Any) -> list[tuple[str, Any]]:
        return [(name(key, "a field's name"), inner(item)) for key, item in pairs]

    if type(value) not in (list, dict):
        return value
    within(depth, limits.NESTING, "the nesting of values")
    if type(value) is list:
        return [inner(item) for item in value]
    ((kind, content),) = value.items()
    if kind in references:
        return references[kind](content)
    match kind, content:
        case "tuple", list():
            return tuple(map(inner, content))
        case "torch", str() if content in _CONSTANTS:
            return _CONSTANTS[content]
        case "float", "inf" | "-inf" | "nan":
            return float(content)
        case "shape", list():
            return torch.Size([typed(inner(size), int, "a size") for size in content])
        case "complex", [real, imaginary]:
            return complex(inner(real), inner(imaginary))
        case "bytes", str():
            return bytes.fromhex(content)
        case "dict" | "ordered_dict", list():
            return (dict if kind == "dict" else OrderedDict)(
                (decode(key, {}, depth + 1), inner(item)) for key, item in content
            )
        case "record", [title, list(pairs), list(absent)]:
            return Record(fields(pairs), name(title, "a class's name"), [name(each, "a field") for each in absent])
        case "named_tuple", [title, list(pairs)]:
            named = dict(fields(pairs))
            return Row(named.values(), name(title, "a class's name"), list(named))
    raise ModelFileError(f"{shown(value)} is not a value that may stand here")

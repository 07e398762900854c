"""IPEX's int8 calibration file: one entry for each quantizable operator, in order of execution."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._quant.files import RecipeError, read_json, write_text
from ..._quant.observers import MinMax, MovingAverage
from .callers import Caller, user_frame

FULL_SCALE = 127.5
NAMES = (
    *("Convolution", "Convolution_Relu", "Convolution_Sum", "Convolution_Sum_Relu", "Linear", "LinearFuseEltwise"),
    *("BatchNorm", "MaxPooling", "AvgPool2d", "AdaptiveAvgPool2d", "Relu", "Relu_"),
)


class _IpexAverage(MovingAverage):
    def __init__(self) -> None:
        super().__init__()
        self._batches = 1 << 30  # so that every batch after the first weighs 0.01


_OBSERVERS = {"min_max": MinMax, "moving_averager_min_max": _IpexAverage}


@dataclass(frozen=True)
class CalibrationEntry:
    id: int
    name: str
    algorithm: str = "min_max"
    weight_granularity: str = "per_channel"
    inputs_scale: list[float] = field(default_factory=lambda: [1.0])
    outputs_scale: list[float] = field(default_factory=lambda: [1.0])
    inputs_uint8_used: list[bool] = field(default_factory=lambda: [False])
    outputs_uint8_used: list[bool] = field(default_factory=lambda: [False])
    quantized: bool = True


def _is_list_of(value: object, is_good: Callable[[object], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_good, value))


def _parse_entry(position: int, item: Any) -> CalibrationEntry:
    def is_scale(value: Any) -> bool:
        return type(value) in (int, float) and 1e-30 < value < 1e30

    scales = "a list of positive numbers", lambda value: _is_list_of(value, is_scale)
    flags = "a list of true or false", lambda value: _is_list_of(value, lambda flag: type(flag) is bool)
    rules: dict[str, tuple[str, Any]] = {
        "id": (f"its place in the list, {position}", lambda value: value == position),
        "name": (f"one of {', '.join(NAMES)}", lambda value: value in NAMES),
        "algorithm": (" or ".join(_OBSERVERS), lambda value: value in tuple(_OBSERVERS)),
        "weight_granularity": ("per_channel or per_tensor", lambda value: value in ("per_channel", "per_tensor")),
        "inputs_scale": scales,
        "outputs_scale": scales,
        "inputs_uint8_used": flags,
        "outputs_uint8_used": flags,
        "quantized": ("true or false", lambda value: type(value) is bool),
    }
    if not isinstance(item, dict):
        raise RecipeError(f"entry {position} must be an object")
    for name in (*item, *rules):
        if name not in item or name not in rules:
            raise RecipeError(f"entry {position} {'lacks the' if name in rules else 'has an unknown'} field {name!r}")
        if not rules[name][1](item[name]):
            raise RecipeError(f"entry {position} has {name} {item[name]!r}, which must be {rules[name][0]}")
    return dataclasses.replace(CalibrationEntry(**item), id=position)


def _scale(observer: MinMax) -> list[float]:
    low, high = observer.range()
    largest = max(-low.item(), high.item())
    return [FULL_SCALE / largest if largest > 1e-20 else 1.0]


def _broken_entry(error: RecipeError) -> str:
    """Entries hold no other objects, so each closing brace ends one."""
    cause = error.__context__
    return f"at entry {cause.doc.count('}', 0, cause.pos)}, " if isinstance(cause, json.JSONDecodeError) else ""


class Configuration:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.origin = "this calibration" if path is None else os.fspath(path)
        self.loaded: list[CalibrationEntry] = []
        self._observed: list[tuple[CalibrationEntry, MinMax, MinMax]] = []
        if path is not None:
            try:
                items = read_json(path)
                if not isinstance(items, list) or not items:
                    raise RecipeError("it must be a list with an entry for each operator")
                self.loaded = [_parse_entry(position, item) for position, item in enumerate(items)]
            except RecipeError as error:
                raise RecipeError(f"{self.origin}: {_broken_entry(error)}{error}") from None

    def entries(self) -> list[CalibrationEntry]:
        """From calibration if there was any, or else from the file."""
        seen = [
            dataclasses.replace(entry, inputs_scale=_scale(inputs), outputs_scale=_scale(outputs))
            for entry, inputs, outputs in self._observed
        ]
        return seen or self.loaded

    def mismatch(self, detail: str) -> RecipeError:
        return RecipeError(f"{self.origin} is for another model, or for its eager or scripted form: {detail}")

    def check_name(self, entry: CalibrationEntry, name: str) -> None:
        if entry.name != name:
            raise self.mismatch(f"entry {entry.id} is a {entry.name}, and this operator is a {name}")

    def observe(self, position: int, name: str, source: torch.Tensor, result: torch.Tensor) -> None:
        if position > len(self._observed):
            raise ValueError(f"calibration did not see entry {len(self._observed)}: a scripted module could not run")
        if position == len(self._observed):
            if self.loaded and position >= len(self.loaded):
                raise self.mismatch(f"it has no entry {position}, for a {name}")
            # The user's edits carry over.
            entry = self.loaded[position] if self.loaded else CalibrationEntry(position, name)
            entry = dataclasses.replace(entry, inputs_uint8_used=[False], outputs_uint8_used=[False])
            self.check_name(entry, name)
            self._observed.append((entry, _OBSERVERS[entry.algorithm](), _OBSERVERS[entry.algorithm]()))
        entry, *observers = self._observed[position]
        self.check_name(entry, name)
        extremes = [torch.stack(tensor.detach().float().aminmax()).view(2, 1) for tensor in (source, result)]
        if not all(pair.isfinite().all() for pair in extremes):
            raise ValueError(f"calibration met NaN or infinity at entry {position} ({name})")
        for observer, pair in zip(observers, extremes):
            observer.observe(pair)

    def save(self, path: str | os.PathLike[str]) -> None:
        if not self._observed:
            raise ValueError(
                f"calibration saw no operator, so {os.fspath(path)} is left as it is: "
                'run the model on the device inside AutoMixPrecision(conf, "calibration") first'
            )
        write_text(path, json.dumps([dataclasses.asdict(entry) for entry in self.entries()], indent=2))


class Cursor:
    """Counts the quantizable operators of one AutoMixPrecision block."""

    def __init__(self, configuration: Configuration, calibrates: bool) -> None:
        self.configuration, self.calibrates, self.position = configuration, calibrates, 0
        self.entries = [] if calibrates else configuration.entries()
        self._block = id(user_frame(sys._getframe()))  # the frame itself would keep its tensors alive
        self._callers: dict[int, Caller] = {}  # of the operator that last took each entry

    def observe(self, name: str, source: torch.Tensor, result: torch.Tensor) -> None:
        self.configuration.observe(self.position, name, source, result)
        self.position += 1

    def next_entry(self, name: str, weight: torch.Tensor | None = None, takes_int8: bool = False) -> CalibrationEntry:
        """The list starts again for the next batch of the same block, but only for the operators that it had."""
        if not self.entries:
            raise ValueError("int8 needs scales: calibrate first, or pass AmpConf a configure_file")
        place, caller = self.position % len(self.entries), Caller.find(weight)
        try:
            if self.position >= len(self.entries) and not self._is_next_batch(place, caller, takes_int8):
                raise self.configuration.mismatch(
                    f"it has no entry {len(self.entries)}, for a {name}. "
                    "If that begins another model or batch, give it its own AutoMixPrecision block"
                )
            self.configuration.check_name(self.entries[place], name)
        except RecipeError:
            self.position = 0  # a block that is never left may go on with the right model
            raise
        self._callers[place] = caller
        self.position += 1
        return self.entries[place]

    def _is_next_batch(self, place: int, caller: Caller, takes_int8: bool) -> bool:
        earlier = self._callers[place]
        if place == 0:
            if caller.forward is not None and caller.forward is earlier.forward:
                return False
            # Within one call of a function, a layer that takes an int8 result is the model going on.
            if takes_int8 and caller.frame is earlier.frame and id(caller.frame) != self._block:
                return False
        return caller.is_same_layer(earlier)

    def check_finished(self) -> None:
        entries = self.entries or self.configuration.loaded
        if entries and self.position % len(entries):
            entry = entries[self.position % len(entries)]
            raise self.configuration.mismatch(f"the model ended before entry {entry.id}, a {entry.name}")

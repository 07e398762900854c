"""What stands for TorchScript when a 2.x program traces, freezes, saves and loads its optimized model."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from .._frontend.clone import STAND_IN
from .._integrations.generation import generates
from .._progress import Spent
from .._quant.accuracy import Accuracy
from .._serialize import loading, saving
from .._tuning.samples import Sample
from ._jit.step_graph import graph_for
from ._missing import check_device
from ._models import CASTABLE, IpexForward, Method, cast_floats, compiled, floats_among, forward_of

File = str | os.PathLike[str] | BinaryIO
_NO_CACHE: dict[str, object] = {"use_cache": False}


def sample_of(inputs: object, keywords: Mapping[str, object] | None = None) -> Sample:
    """From an example as `torch.jit.trace` takes it."""
    args = () if inputs is None else tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    return Sample(args, dict(keywords or {}))


def _autocast_now() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _with_methods(model: nn.Module) -> nn.Module:
    vars(model).update(save=Method(save, model), graph_for=Method(graph_for, model))
    return model


def script(forward: IpexForward, autocast: torch.dtype | None = None) -> nn.Module:
    """The model itself, which keeps its captures, unless it has to differ."""
    model, settings = forward.module, forward.settings
    if settings.observations is not None:
        raise TypeError("this model is being calibrated: pass it to ipex.quantization.convert, and trace the result")
    if autocast not in (None, settings.autocast) or (hasattr(type(model), "save") and "save" not in vars(model)):
        accuracy = settings.accuracy and Accuracy(settings.accuracy.usual)
        settings = replace(settings, autocast=autocast or settings.autocast, accuracy=accuracy, spent=Spent())
        model = compiled(model, settings, inplace=False)
    return _with_methods(model)


def trace(forward: IpexForward, inputs: object, keywords: Mapping[str, object] | None) -> nn.Module:
    """A trace holds autocast's casts, so later calls have them with or without it."""
    if inputs is None and keywords is None:
        raise TypeError("trace needs example inputs")
    model = script(forward, _autocast_now())
    vars(model)[STAND_IN].example = example = sample_of(inputs, keywords)
    if not model.training:  # where a call would draw random numbers
        example.run(model)
    return model


def freeze(model: nn.Module) -> nn.Module:
    """Constants are folded in any case."""
    if model.training:
        raise RuntimeError("only a model in eval mode can be frozen: call .eval() first")
    return script(forward) if (forward := forward_of(model)) else model


def is_loaded(target: object) -> bool:
    return isinstance(target, loading.LoadedModel)


def save(model: nn.Module, f: File, _extra_files: Mapping[str, object] | None = None) -> None:
    _check_no_extras(_extra_files)
    forward = forward_of(model)
    if forward and forward.example is not None and not model.training:
        example = forward.example if isinstance(forward.example, Sample) else sample_of(forward.example)
        # A file holds no call that returns a key-value cache.
        example._replace(kwargs=(_NO_CACHE if generates(model) else {}) | example.kwargs).run(model)
    if isinstance(f, (str, os.PathLike)):
        return saving.save(model, f)
    with tempfile.TemporaryDirectory() as folder:
        saving.save(model, path := Path(folder, "model"))
        with path.open("rb") as saved:
            shutil.copyfileobj(saved, f)


def is_saved_model(f: File) -> bool:
    """TorchScript is a zip file. Ours begins with a length in eight bytes, and then JSON."""
    if isinstance(f, (str, os.PathLike)):
        if not os.path.isfile(f):
            return False
        with open(f, "rb") as file:
            return is_saved_model(file)
    position, start = f.tell(), f.read(9)
    f.seek(position)
    return start[8:] == b"{" and not start.startswith(b"PK\x03\x04")


def load(
    f: File,
    map_location: str | torch.device | None = None,
    _extra_files: Mapping[str, object] | None = None,
    _restore_shapes: bool = False,
) -> nn.Module:
    _check_no_extras(_extra_files)
    check_device(map_location or "cpu", "cpu")
    if isinstance(f, (str, os.PathLike)):
        return loading.open_model(os.fspath(f), None, _TracedForward)
    folder = tempfile.mkdtemp()
    remove = functools.partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        with open(path := os.path.join(folder, "model"), "wb") as copy:
            shutil.copyfileobj(f, copy)
        model = load(path)
    except BaseException:
        remove()
        raise
    weakref.finalize(model, remove)
    return model


def _check_no_extras(files: Mapping[str, object] | None) -> None:
    if files:
        raise NotImplementedError("a torchweld model's file holds no _extra_files: keep them in files beside it")


class _TracedForward(loading.LoadedForward):
    """As TorchScript does, it runs with the casts that were traced, whatever the caller's autocast."""

    def __init__(self, module: nn.Module, *rest: Any) -> None:
        super().__init__(module, *rest)
        _with_methods(module)
        self._modes: dict[frozenset[torch.dtype], list[torch.dtype | None]] = {}  # by the inputs' floating dtypes
        for saved in self.document.traces:
            dtypes = frozenset(spec.dtype for spec in saved.inputs if spec.dtype.is_floating_point)
            self._modes.setdefault(dtypes, []).append(saved.autocast)
        is_uncached = all(saved.kwargs.get("use_cache") is False for saved in self.document.traces)
        self._implied = _NO_CACHE if is_uncached else {}
        self._is_lowered = self.settings.lowers_precision or any(map(any, self._modes.values()))

    def _route(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        kwargs = self._implied | kwargs
        dtypes = frozenset(each.dtype for each in floats_among((*args, *kwargs.values())))
        if dtypes not in self._modes and self._is_lowered and dtypes <= CASTABLE:
            dtypes = next((each for each in self._modes if len(each) == 1), dtypes)
            for dtype in dtypes if dtypes in self._modes else ():
                args, kwargs = cast_floats((args, kwargs), dtype)
        modes = self._modes.get(dtypes)
        if not modes or _autocast_now() in modes:
            return super()._route(args, kwargs)
        with torch.autocast("cpu", modes[0], enabled=modes[0] is not None):
            return super()._route(args, kwargs)

"""Scripted and traced modules: torchweld's own pipeline, in the precision that is in force at each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._capture.errors import Uncapturable
from ..._frontend.clone import STAND_IN, independent_copy
from ..._frontend.forward import NOT_RUN, Forward, install
from ..._frontend.python_runs import is_transformed, isa_or_warn
from ..._quant.accuracy import Accuracy
from ..._settings import Settings
from ..._torch import pytree
from ..._tuning.calibration import Sample, retarget
from .._amp.configure import CalibrationEntry, Cursor
from .._amp.switches import is_unmixed, mixing_now, switches, unmixed
from .._device.memory import NAME, materialize_all, memory_of, on_host
from .._device.precision import Precision, narrowed
from .scripted_int8 import EntryChooser
from .step_graph import graph_for

_DIFFER_IN_TRAINING = _torch.NormBase, _torch.DropoutNd, nn.MultiheadAttention, nn.RReLU


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self.function(*args, **kwargs)


class _FollowsMode(Forward):
    """A compiled forward that is retargeted when the precision mode has changed."""

    def __init__(self, module: nn.Module, replaced: Any, settings: Settings) -> None:
        super().__init__(module, replaced, settings)
        self._mode: Any = None

    def __reduce__(self) -> Any:
        return _restored, (self.module, self.replaced, self.settings.fuses, self.settings.module_path)

    @_torch.disable_dynamo
    def _route(self, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
        if self.settings.module_path:
            return super()._route(args, kwargs) if is_unmixed() else self._eager("called by itself", args, kwargs)
        mixing = mixing_now()
        if self.module.training and (mixing.train or self._trains()):
            return self._eager("train mode runs in eager: call .eval() first", args, kwargs)
        if mixing.train and mixing.dtype == torch.bfloat16:  # only the eager operators know what is stored in fp32
            return self._eager("bf16 training runs in eager", args, kwargs)
        if mixing.cursor:
            result = self._in_int8(mixing.cursor, args, kwargs)
            if result is NOT_RUN:  # only eager can count the operators in order of execution
                return self._eager("in int8, a module that is not one graph runs in eager", args, kwargs)
            return result
        with self._lock:
            if mixing.dtype != self._mode:
                self._mode = mixing.dtype
                accuracy = Accuracy() if mixing.dtype else None
                retarget(self.module, replace(self.settings, dtype=mixing.dtype, accuracy=accuracy, chooser=None))
        with unmixed():
            result = super()._route(args, kwargs)
        if mixing.dtype:
            self._store_narrow(result, mixing.dtype, (args, kwargs))
        return result

    def _trains(self) -> bool:
        """TorchScript fused without `.eval()`, so programs leave it out where no layer needs it."""
        return any(module.training and isinstance(module, _DIFFER_IN_TRAINING) for module in self.module.modules())

    def _eager(self, reason: str, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
        """The eager operators mix by themselves."""
        return self.python.run(reason, self.__wrapped__, args, kwargs, all_eager=True)

    def _chooser_for(self, cursor: Cursor) -> EntryChooser:
        start = cursor.position % len(cursor.entries) if cursor.entries else cursor.position
        mode = cursor.calibrates, cursor.configuration.origin, cursor.entries or cursor.configuration, start
        with self._lock:
            if mode != self._mode or not isinstance(self.settings.chooser, EntryChooser):
                self._mode = mode
                self.settings = replace(self.settings, dtype=None, accuracy=None, chooser=EntryChooser(cursor, start))
                for compiled in self.compiled():
                    compiled.retarget(self.settings)
            assert isinstance(self.settings.chooser, EntryChooser)
            return self.settings.chooser

    def _in_int8(self, cursor: Cursor, args: Sequence[object], kwargs: dict[str, Any]) -> Any:
        if self.settings.isa is None or is_transformed() or self.captures.why_in_python():
            return NOT_RUN
        chooser = self._chooser_for(cursor)
        with unmixed():
            result, reason, compiled = self._attempt(args, kwargs)
            if isinstance(reason, Uncapturable) or compiled is None or compiled.latest is None:
                return result
            if result is NOT_RUN:  # such as for NaN, which goes on in fp32
                result = self._eager(str(reason), args, kwargs)
        entry = chooser.step_past(compiled.latest.graph, cursor)
        if entry and not reason:
            self._store_narrow(result, entry, (args, kwargs))
        return result

    def _store_narrow(self, result: object, precision: Precision, given: object) -> None:
        """As the eager operators leave their results. The caller's own tensors are never rounded."""
        others = (*pytree.tree_leaves(given), *self.tensors())
        foreign = {id(memory_of(tensor)) for tensor in others if _is_on_device(tensor)}
        for tensor in filter(_is_on_device, pytree.tree_leaves(result)):
            memory = memory_of(tensor)
            if id(memory) in foreign or tensor.dtype != torch.float32 or tensor.nbytes != memory.host.nbytes():
                continue
            real = on_host(tensor)
            if real.dim() and real.numel() and (not isinstance(precision, CalibrationEntry) or real.sum().isfinite()):
                materialize_all()
                memory.store(narrowed(real, precision), real.stride())


def _restored(module: nn.Module, replaced: object, fuses: bool, module_path: str) -> _FollowsMode:
    return _FollowsMode(module, replaced, Settings(isa_or_warn(), fuses=fuses, module_path=module_path))


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and value.device.type == NAME


def is_scripted(target: object) -> bool:
    forward = vars(target).get(STAND_IN) if isinstance(target, nn.Module) else None
    return isinstance(forward, _FollowsMode) and not forward.settings.module_path


def script(target: nn.Module | Callable[..., Any]) -> nn.Module:
    """A module of the same class, on the same parameters. Control flow on tensors' values is kept."""
    if not callable(target) or isinstance(target, torch.jit.ScriptModule):
        raise TypeError(f"script and trace take a module or a function, not {type(target).__name__}")
    if isinstance(target, nn.Module) and is_scripted(target):
        return target
    module = independent_copy(target) if isinstance(target, nn.Module) else _Function(target).eval()
    install(module, Settings(isa_or_warn(), fuses=switches.jit_opt), _FollowsMode)
    vars(module).update(graph_for=functools.partial(graph_for, module))
    return module


def trace(
    target: nn.Module | Callable[..., Any], example_inputs: Any = None, example_kwarg_inputs: Any = None
) -> nn.Module:
    """As `script`, and compiled for the example at once. Nothing of the example is baked in."""
    if example_inputs is None and example_kwarg_inputs is None:
        raise TypeError("trace needs example inputs")
    module, args = script(target), () if example_inputs is None else example_inputs
    args = args if isinstance(args, (tuple, list)) else (args,)
    if not module.training:  # where a call would update BatchNorm's statistics
        with unmixed():
            Sample(tuple(args), example_kwarg_inputs or {}).run(module)
    return module

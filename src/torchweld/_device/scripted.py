"""Scripted and traced modules: torchweld's own pipeline, in the precision that is in force at each call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._engines.plan import Plan
from .._frontend.clone import independent_copy
from .._frontend.forward import forwards_of, install
from .._frontend.python_runs import isa_or_warn
from .._settings import Settings
from .._tuning.calibration import Sample, retarget
from .kinds import kind_of
from .memory import Held, memory_of, on_host
from .scripted_int8 import EntryChooser
from .switches import Mixing, mixing_now, switches, unmixed


@dataclass(frozen=True)
class GraphNode:
    _kind: str

    def kind(self) -> str:
        return self._kind


@dataclass(frozen=True)
class StepGraph:
    _nodes: tuple[GraphNode, ...]

    def nodes(self) -> Iterator[GraphNode]:
        return iter(self._nodes)

    def __str__(self) -> str:
        return "\n".join(node.kind() for node in self._nodes)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _FollowsMode:
    """Stands around the compiled forward, and retargets it when the precision mode has changed."""

    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self._module, self._settings, self.__wrapped__ = module, settings, module.forward
        self._mode: Hashable = None
        self._chooser: EntryChooser | None = None
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_mode": "unknown", "_chooser": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def _follow(self, mixing: Mixing) -> None:
        cursor = mixing.cursor
        mode: Hashable = mixing.dtype
        if cursor:
            start = cursor.position % len(cursor.entries) if cursor.entries else cursor.position
            mode = cursor.configuration if cursor.calibrates else repr(cursor.entries), start
        with self._lock:
            if mode != self._mode:
                self._mode, self._chooser = mode, EntryChooser(cursor) if cursor else None
                dtype = None if cursor else mixing.dtype
                retarget(self._module, replace(self._settings, dtype=dtype, chooser=self._chooser))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mixing = mixing_now()
        if self._module.training:
            return self.__wrapped__(*args, **kwargs)  # in eager, which mixes by itself
        self._follow(mixing)
        with unmixed():
            result = self.__wrapped__(*args, **kwargs)
        if mixing.cursor and self._chooser:
            mixing.cursor.position += len(self._chooser.places)
        if mixing.dtype:
            self._store_narrow(result, mixing, (args, kwargs))
        return result

    def _store_narrow(self, result: Any, mixing: Mixing, given: Any) -> None:
        """As the eager operators leave their results."""
        entry = self._chooser.result_entry if self._chooser else None
        others = (*pytree.tree_leaves(given), *self._module.parameters(), *self._module.buffers())
        foreign = {id(memory_of(tensor)) for tensor in others if _is_on_device(tensor)}
        for tensor in filter(_is_on_device, pytree.tree_leaves(result)):
            memory, real = memory_of(tensor), on_host(tensor)
            if id(memory) in foreign or real.dtype != torch.float32 or real.nbytes != memory.host.nbytes():
                continue
            if mixing.dtype == torch.bfloat16:
                memory.hold(Held(real.bfloat16()), real.stride())
            elif entry and real.isfinite().all():
                memory.hold(Held.quantized(real, entry.outputs_scale[0]), real.stride())

    def graph_for(self, *args: Any, **kwargs: Any) -> StepGraph:
        """Runs the module, and lists the steps that ran."""

        def plans() -> list[Plan]:
            every = (compiled for forward in forwards_of(self._module).values() for compiled in forward.all_compiled())
            return [plan for compiled in every for _, _, plan in compiled.plans.values()]

        def python_seconds() -> float:
            return sum(sum(forward.python.seconds.values()) for forward in forwards_of(self._module).values())

        self._follow(mixing_now())
        before, in_python = {plan: plan.program.seconds() for plan in plans()}, python_seconds()
        with torch.no_grad():
            self._module(*args, **kwargs)
        ran = [plan for plan in plans() if plan.program.seconds() != before.get(plan)]
        steps = [step for plan in ran for step in plan.placements if step.reason != "calibration"]
        kinds = [kind_of(step, self._settings.fuses) for step in steps]
        return StepGraph(tuple(map(GraphNode, ["prim::PythonOp"] * (python_seconds() != in_python) + kinds)))


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu and not value.is_meta


def script(target: nn.Module | Callable[..., Any]) -> nn.Module:
    """A module of the same class, on the same parameters. Control flow on tensors' values is kept."""
    if not callable(target) or isinstance(target, torch.jit.ScriptModule):
        raise TypeError(f"script and trace take a module or a function, not {type(target).__name__}")
    if isinstance(vars(target).get("forward"), _FollowsMode):
        return target  # type: ignore[return-value]
    module = independent_copy(target) if isinstance(target, nn.Module) else _Function(target).eval()
    settings = Settings(isa_or_warn(), fuses=switches.jit_opt)
    install(module, settings)
    forward = _FollowsMode(module, settings)
    vars(module).update(forward=forward, graph_for=functools.partial(_FollowsMode.graph_for, forward))
    return module


def trace(
    target: nn.Module | Callable[..., Any], example_inputs: Any = None, example_kwarg_inputs: Any = None
) -> nn.Module:
    """As `script`, and compiled for the example at once. Nothing of the example is baked in."""
    module = script(target)
    if example_inputs is None and example_kwarg_inputs is None:
        raise TypeError("trace needs example inputs")
    args = (
        example_inputs
        if isinstance(example_inputs, (tuple, list))
        else ()
        if example_inputs is None
        else (example_inputs,)
    )
    if not module.training:  # where a call would update BatchNorm's statistics
        with unmixed():
            Sample(tuple(args), example_kwarg_inputs or {}).run(module)
    return module

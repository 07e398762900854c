"""Finds the traces of an optimized model that a file can hold, or says why there are none."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import nn

from .._capture.trace import Function, Trace
from .._frontend import hooks
from .._frontend.clone import is_wrapped
from .._frontend.compiled import Compiled
from .._frontend.drivers import drivers_of
from .._frontend.forward import Forward, forwards_of
from .._frontend.io.arguments import Template
from .._frontend.io.caches import Outcome
from .._ir.graph import Spec
from .._ir.sizes import SizeValues
from .format.errors import ModelFileError, require

_LIKELY_SIZES = (16, 32, 64, 224, 8, 4, 2, 1)
_INSTEAD = (
    "A file holds graphs of forward on tensors and plain values. Save a part that is traced whole, such as an encoder, "
    "or a call with use_cache=False. Or else ship the model's own weights, "
    "and call torchweld.optimize and torchweld.warmup when the process starts"
)


@dataclass(frozen=True, eq=False)
class Capture:
    """A trace, with the call that it was made from."""

    trace: Trace
    function: Function
    template: Template
    state: Sequence[torch.Tensor]
    inputs: list[Spec]
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    example: list[list[int]] | None  # the inputs' shapes


def given_specs(traced: Trace) -> list[Spec]:
    """Of the inputs, then the state, then the tensors that were found."""
    nodes = sorted(traced.graph.find_nodes(op="placeholder"), key=lambda node: node.meta["position"])
    return [node.meta["spec"] for node in nodes]


def check_savable(fast: nn.Module, forward: Forward) -> None:
    require(not hooks.has_effects(fast), "it has hooks, which are Python: remove them, and add them again after load")
    require(
        not is_wrapped(fast) and type(fast).__call__ is nn.Module.__call__,
        "Python code is wrapped around its forward: put that code in a module's forward, and optimize that module",
    )
    trains = any(module.training for module in fast.modules())
    require(not trains, "it is in train mode: call .eval(), run it on an example, and save it then")
    in_python = forward.captures.why_in_python()
    require(not in_python, f"it has no graph of its own ({in_python}). {_INSTEAD}")


def captures_of(fast: nn.Module, forward: Forward, generates: bool, why_not: str) -> list[Capture]:
    """Those made without gradients come first, since a loaded model takes the first trace that fits.

    `generates` says whether the file has `generate` beside them, and `why_not` why it does not, if the model has.
    """
    current = [entry.call for entry in forward.captures.current()]
    calls = [call for call in current if isinstance(call, Compiled)]
    found = sorted((each for call in calls for each in _of_call(call)), key=lambda each: each[0])
    reasons = [str(call) for call in current if not isinstance(call, Compiled)]
    reasons += [variant.mismatch for call in calls for variant in call.variants if variant.mismatch]
    cached = [each.trace.structure for call in calls for each in call.variants if each.trace.structure.type is Outcome]
    has_generated = any(each.name == "generate" and each.python.seconds for each in drivers_of(fast))
    if why_not and (cached or has_generated or not found):
        reasons.insert(0, f"generate cannot be saved, since {why_not}")
    elif any(not (generates and structure.context.arguments) for structure in cached):
        reasons.append("it takes or returns a key-value cache: pass use_cache=False")
    if not found and not generates:
        raise ModelFileError(_why_none(fast, reasons or list(forward.python.seconds)))
    if reasons or forward.dynamo_graphs:
        reason = next(iter(reasons or forward.python.seconds), "only Dynamo captures it")
        warnings.warn(f"a kind of call is left out of the file: {reason}", stacklevel=4)
    return [capture for _, capture in found]


def _why_none(fast: nn.Module, reasons: list[str]) -> str:
    if reasons:
        return f"a file can hold none of its calls ({'; '.join(reasons)}). {_INSTEAD}"
    called = [path for path, forward in forwards_of(fast).items() if path and forward.compiled()]
    parts = f" Only parts of it were called, such as {called[0]!r}, which can be saved by itself." if called else ""
    return (
        "it has not been called since it was optimized or changed, so it has no graph: "
        f"call it on an example of each kind of call, or use torchweld.warmup.{parts}"
    )


def _of_call(call: Compiled) -> Iterator[tuple[bool, Capture]]:
    """With whether gradients were on."""
    function: Any = call.function
    state = function.state
    for variant in call.variants:
        if variant.trace.structure.type is Outcome or variant.mismatch:
            continue
        modes = variant.kind.modes
        traced, tensors, specs = variant.trace, [*state, *variant.trace.found], given_specs(variant.trace)
        inputs = specs[: len(specs) - len(tensors)]
        if specs[len(inputs) :] != [Spec(tuple(each.shape), each.dtype, each.stride()) for each in tensors]:
            continue  # from before a change to a weight's dtype or layout
        require(not traced.devices and all(each.is_cpu for each in tensors), "it is not on the CPU: move it there")
        planned = [plan.sizes for plan in list(variant.executable.plans.values())]
        known = planned[0] if planned else _some_sizes(traced)
        example = [list(known.shape(spec.shape)) for spec in inputs] if known else None
        capture = Capture(
            traced, function, function.template, state, inputs, modes.autocast, modes.default_dtype, example
        )
        yield modes.gradients is not None, capture


def _some_sizes(traced: Trace) -> SizeValues | None:
    """Sizes that the trace holds for, once its plans are gone, as they are after calibration."""
    guard = traced.guard
    equal = {str(each.lhs): each.rhs for each in guard.conditions if isinstance(each, sympy.Eq) and each.lhs.is_Symbol}
    for size in _LIKELY_SIZES:
        for batch in (1, size):
            symbols = {name: size if axis else batch for name, (_, axis) in guard.symbols.items()}
            with contextlib.suppress(ArithmeticError):
                for name in (*equal, *equal):  # twice, since one may be given in terms of another
                    symbols[name] = SizeValues(symbols)(equal[name])
                if all(map(known := SizeValues(symbols), guard.conditions)):
                    return known
    return None

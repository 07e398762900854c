"""optimize, refresh and explain."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from ._frontend import accounts, backend
from ._frontend.clone import independent_copy
from ._frontend.forward import forwards_of, install
from ._frontend.python_runs import isa_or_warn
from ._frontend.writes import note_writes
from ._report import Report
from ._settings import Settings

_Model = TypeVar("_Model", bound=nn.Module)


def optimize(model: _Model) -> _Model:
    """A model of the same class, on the same parameters and buffers, that runs on generated kernels.

    It is compiled at its first call, and gives eager's answers for inputs of any shape. `model` is left as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"optimize takes a torch.nn.Module, not {type(model).__name__}; "
            'for a function, use torch.compile(function, backend="torchweld")'
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("optimize cannot read TorchScript: pass the module that it was scripted or traced from")
    fast = independent_copy(getattr(model, "_orig_mod", model))
    install(fast, Settings(isa_or_warn()))
    return fast  # type: ignore[return-value]


def refresh(fast: nn.Module) -> None:
    """Makes the next call read the model afresh, after changes that torch does not count.

    Those are writes through `.data` or NumPy, and writes to tensors that were made under `inference_mode`.
    """
    _require_optimized(fast, "refresh")
    note_writes([*fast.parameters(), *fast.buffers()])
    for forward in forwards_of(fast).values():
        note_writes(forward.tensors())
        forward.forget_traces()


def explain(fast: nn.Module) -> Report:
    """The steps of the calls so far, with the engine that ran each and its share of the time."""
    _require_optimized(fast, "explain")
    forwards = forwards_of(fast)
    steps = [step for path, forward in forwards.items() for step in accounts.forward_steps(forward, path)]
    isas = [forward.settings.isa for forward in forwards.values()]
    for graph, compiled in backend.graphs_of(fast):
        steps += accounts.graph_steps(graph, compiled)
        isas.append(graph.settings.isa)
    return Report(steps=accounts.with_shares(steps), isa=next((isa.name for isa in isas if isa), "none"))


def _require_optimized(fast: Any, caller: str) -> None:
    if not isinstance(fast, nn.Module) or not (forwards_of(fast) or backend.is_compiled(fast)):
        raise TypeError(
            f'{caller} takes a model from torchweld.optimize(model) or torch.compile(model, backend="torchweld"), '
            f"not this {type(fast).__name__}"
        )

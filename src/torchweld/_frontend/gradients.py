"""Gradients of a compiled call. The forward pass keeps nothing, so backward runs the model again in eager.

Each result is a node of its own, linked to the results that it was computed from. So hooks, `retain_grad` and the
gradient of one result by another work as in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .._capture.lineage import Lineage
from .._capture.trace import Trace, flatten

Rerun = Callable[[Sequence[Any]], Any]  # the call in eager, on other tensors


class _Replay:
    """The eager run, made when the first result's gradient is asked for and shared with the others."""

    def __init__(self, traced: Trace, rerun: Rerun, values: Sequence[Any]) -> None:
        self.saved = [
            None
            if not torch.is_tensor(value)
            else value.clone()
            if at in traced.written or value.is_inference()
            else value
            for at, value in enumerate(values)
        ]
        self._ints = [None if torch.is_tensor(value) else value for value in values]
        self._rerun, self._written = rerun, traced.written
        self._random_state = torch.get_rng_state() if traced.is_random else None
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        self._done: tuple[list[Any], list[Any]] | None = None

    def sources_and_results(self, saved: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if self._done is None:
            with torch.enable_grad(), torch.random.fork_rng([]), torch.autocast("cpu", *self._autocast):
                if self._random_state is not None:
                    torch.set_rng_state(self._random_state)
                # Aliases stop the search for gradients here, even if one input was computed from another.
                sources = [
                    number if tensor is None else tensor.clone() if at in self._written else tensor.view_as(tensor)
                    for at, (tensor, number) in enumerate(zip(saved, self._ints))
                ]
                self._done = sources, flatten(self._rerun(sources))[0]
        return self._done


def _stop_at(tensor: torch.Tensor) -> Any:
    """The tensor's own node carries its gradient further."""
    assert tensor.grad_fn
    return tensor.grad_fn.register_prehook(
        lambda gradients: tuple(None if at == tensor.output_nr else each for at, each in enumerate(gradients))
    )


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, lineage: Lineage, leaves: list[Any], *sources_then_parents: Any) -> Any:
        ctx.replay, ctx.lineage = replay, lineage
        ctx.save_for_backward(*replay.saved)
        ctx.set_materialize_grads(False)
        # Detached, a view may be changed in place later, which autograd refuses for a Function's own views.
        return leaves[lineage.indices[0]].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        sources, results = ctx.replay.sources_and_results(ctx.saved_tensors)
        parents, needed = [results[index] for index in ctx.lineage.parents], ctx.needs_input_grad[3:]
        wanted = [value for value, need in zip((*sources, *parents), needed) if need]
        with ExitStack() as stack:
            for parent in parents:
                stack.enter_context(_stop_at(parent))
            options = {"allow_unused": True, "retain_graph": True, "create_graph": torch.is_grad_enabled()}
            found = iter(torch.autograd.grad(results[ctx.lineage.indices[0]], wanted, gradient, **options))  # type: ignore[arg-type]
        return None, None, None, *(next(found) if need else None for need in needed)


def with_gradients(traced: Trace, run: Callable[[], list[Any]], rerun: Rerun, values: Sequence[Any]) -> list[Any]:
    """`run` is the compiled call, which gives the output's leaves."""
    replay = _Replay(traced, rerun, values)
    leaves = run()
    for lineage in traced.lineage:
        result = Recomputed.apply(replay, lineage, leaves, *values, *(leaves[index] for index in lineage.parents))
        for index in lineage.indices:
            leaves[index] = result
    replay.saved = []  # autograd holds them now, and frees them after backward
    return leaves

"""A compiled call in autograd's graph.

One node runs the whole backward pass. Each result has a node of its own before that one, linked to the results that it
was computed from. So hooks, `retain_grad` and the gradient of one result by another work as in eager.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from .. import _torch
from .._backends.constants import RunInEager
from .._capture.dependencies import OutputDependencies
from .._capture.errors import Uncapturable
from .._capture.trace import Trace
from .replay import Replay
from .steps import Graded, PausedStep


class TrainingCall:
    """What one call's backward pass may need. `step` is its forward pass, if that was kept for `step.graded`."""

    def __init__(
        self, replay: Replay, begin: Callable[[Graded, Sequence[Any]], PausedStep], expect: Callable[[Graded], None]
    ) -> None:
        self.replay, self.begin, self.expect = replay, begin, expect
        self.step: PausedStep | None = None
        self._parents: list[tuple[weakref.ref[torch.Tensor], Any]] = []

    def watch(self, parent: torch.Tensor) -> None:
        parent.register_hook(lambda _: None).remove()  # makes the dict of hooks, which may outlive the tensor
        self._parents.append((weakref.ref(parent), _torch.gradient_hooks_of(parent)))

    def shows_inner_gradients(self) -> bool:
        """Whether somebody may look at the gradient that flows from one result to another."""
        asks_for_some = not _torch.wants_all_gradients()  # as `torch.autograd.grad` does
        return asks_for_some or any(hooks or getattr(ref(), "retains_grad", False) for ref, hooks in self._parents)


class CompiledBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: TrainingCall, results: dict[int, torch.Tensor], *sources: Any) -> Any:
        ctx.call, ctx.indices = call, list(results)
        ctx.save_for_backward(*call.replay.saved)
        ctx.set_materialize_grads(False)
        return tuple(result.new_empty(()).expand(result.shape) for result in results.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        given = {index: gradient for index, gradient in zip(ctx.indices, gradients) if gradient is not None}
        call, needed = ctx.call, ctx.needs_input_grad[2:]
        step, call.step = call.step, None
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        # Gradients of gradients, and a batch of gradients under vmap, take eager's operators.
        if not torch.is_grad_enabled() and all(map(_is_plain, given.values())):
            with suppress(RunInEager, Uncapturable):
                if step is None or step.graded != tuple(given):
                    step = None  # frees its memory first
                    with call.replay.as_before():
                        step = call.begin(tuple(given), call.replay.values(ctx.saved_tensors))
                call.expect(step.graded)
                return None, None, *(each if need else None for each, need in zip(step.finish(given.values()), needed))
        return None, None, *call.replay.gradients(ctx.saved_tensors, given, (), needed)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_batched = _torch.is_legacy_batched(tensor) or _torch.are_transforms_active()
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not is_batched


class CompiledResult(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: TrainingCall, output: OutputDependencies, leaves: list[Any], _: Any, *sources_then_parents: Any
    ) -> Any:
        ctx.call, ctx.dependencies = call, output
        ctx.save_for_backward(*(call.replay.saved if output.parents else ()))
        ctx.set_materialize_grads(False)
        # Detached, a view may be changed in place later, which autograd refuses for a Function's own views.
        return leaves[output.indices[0]].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        needed, (indices, parents, *_) = ctx.needs_input_grad[4:], ctx.dependencies
        if gradient is None or not parents or not ctx.call.shows_inner_gradients():
            return None, None, None, gradient, *[None] * len(needed)
        return (
            None,
            None,
            None,
            None,
            *ctx.call.replay.gradients(ctx.saved_tensors, {indices[0]: gradient}, parents, needed),
        )


def connect(traced: Trace, call: TrainingCall, leaves: list[Any], values: Sequence[Any]) -> list[Any]:
    """Gives the output's leaves their places in autograd's graph."""

    def among(positions: Iterable[int]) -> list[Any]:
        return [value if at in positions else None for at, value in enumerate(values)]

    results = {output.indices[0]: leaves[output.indices[0]] for output in traced.dependencies if not output.is_view}
    tokens = CompiledBackward.apply(call, results, *among({at for each in traced.dependencies for at in each.sources}))
    token_of = dict(zip(results, tokens))
    for output in traced.dependencies:
        first, parents = output.indices[0], [leaves[index] for index in output.parents]
        if output.is_view:  # autograd's own view, whose gradient follows a later write to either
            result = parents[0].as_strided(leaves[first].shape, leaves[first].stride(), leaves[first].storage_offset())
        else:
            edges = (*among(output.sources), *parents) if parents else ()
            result = CompiledResult.apply(call, output, leaves, token_of[first], *edges)
        for index in output.indices:
            leaves[index] = result
    for index in {index for output in traced.dependencies if not output.is_view for index in output.parents}:
        call.watch(leaves[index])
    call.replay.saved = []  # autograd holds them now, and frees them after backward
    return leaves


def check_differentiable(traced: Trace, values: Sequence[Any]) -> None:
    """Raises RunInEager where only eager gives eager's gradients. `values` are the inputs and the state."""
    outputs = [leaf for leaf in traced.outputs if getattr(leaf, "requires_grad", False)]
    if traced.writes_need_gradients or not all(leaf.is_result for leaf in outputs):
        raise RunInEager("an argument or a weight that needs a gradient is returned or changed in place")
    if not torch.is_grad_enabled():
        raise RunInEager("the model turns gradients on, and returns a tensor that needs one")
    if any(at >= len(values) for at in traced.written):
        raise RunInEager("a global tensor is changed in place while gradients are on")
    reached = [output.sources for output in traced.dependencies]
    # Such a hook would be called with None when that result goes unused.
    if any(
        _torch.gradient_hooks_of(values[at]) for at in frozenset().union(*reached) - frozenset.intersection(*reached)
    ):
        raise RunInEager("a tensor with a hook serves only some of the results")

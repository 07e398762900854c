"""Gradients of a compiled call. The forward pass keeps nothing, so backward runs the model again in eager."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclass
class Recipe:
    run: Callable[[], list[Any]]  # the compiled call, which gives the output's leaves
    rerun: Callable[[Sequence[Any]], Any]  # the same in eager, on other tensors
    differentiable: Sequence[bool]  # for each leaf
    written: Collection[int]
    is_random: bool


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *values: Any) -> Any:
        ctx.recipe, ctx.ints = recipe, [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.random_state = torch.get_rng_state() if recipe.is_random else None
        ctx.autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
        ctx.save_for_backward(
            *(
                tensor.clone() if tensor is not None and (at in recipe.written or tensor.is_inference()) else tensor
                for at, tensor in enumerate(tensors)
            )
        )
        ctx.set_materialize_grads(False)
        leaves, recipe.run = recipe.run(), list
        # Detached, a view may be changed in place later, which autograd refuses for a Function's own views.
        return tuple(leaf.detach() if wanted else [leaf] for leaf, wanted in zip(leaves, recipe.differentiable))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        recipe, needed, keep_graph = ctx.recipe, ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad(), torch.random.fork_rng([], recipe.is_random), torch.autocast("cpu", *ctx.autocast):
            if recipe.is_random:
                torch.set_rng_state(ctx.random_state)
            # Aliases stop the search for gradients here, even if one input was computed from another.
            values = [
                number if tensor is None else tensor.clone() if at in recipe.written else tensor.view_as(tensor)
                for at, (tensor, number) in enumerate(zip(ctx.saved_tensors, ctx.ints))
            ]
            leaves = pytree.tree_leaves(recipe.rerun(values))
        pairs = [(leaf, gradient) for leaf, gradient in zip(leaves, gradients) if gradient is not None]
        if not pairs:
            return (None,) * (1 + len(needed))
        outputs, incoming = zip(*pairs)
        sources = [value for value, need in zip(values, needed) if need]
        found = iter(torch.autograd.grad(outputs, sources, incoming, allow_unused=True, create_graph=keep_graph))
        return None, *(next(found) if need else None for need in needed)


def with_gradients(recipe: Recipe, values: Sequence[Any]) -> list[Any]:
    # Leaves that need no gradient pass through autograd inside a list, untouched.
    leaves = Recomputed.apply(recipe, *values)
    return [leaf if wanted else leaf[0] for leaf, wanted in zip(leaves, recipe.differentiable)]

"""The ways in which a function can run, and the comparison of what they give."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._api import optimize
from .._frontend.forward import forwards_of
from .._torch import pytree
from .._tuning.calibration import retarget
from ..ipex import DEVICE


class _AsModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.training = function, getattr(function, "training", False)

    def forward(self, *inputs: object) -> object:
        return self.function(*inputs)


class Place(NamedTuple):
    name: str
    device: str = "cpu"
    engine: str | None = None

    def bind(self, function: Callable[..., Any], dtype: torch.dtype | None = None) -> Callable[..., list[Tensor]]:
        """The function of CPU tensors, run here on copies of them. Its tensors come back on the CPU."""
        module = _AsModule(copy.deepcopy(function) if isinstance(function, nn.Module) else function)
        module = module.to(self.device, dtype)
        if self.engine:
            module = optimize(module, engine=self.engine)
            # Or a wrong engine would be replaced by eager, and pass.
            retarget(module, replace(forwards_of(module)[""].settings, compares_values=False))

        def run(*inputs: Any) -> list[Tensor]:
            copies = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(self.device, copy=True), inputs)
            with torch.random.fork_rng([]):  # so that every place draws the same numbers
                return [leaf.cpu() for leaf in pytree.tree_leaves(module(*copies)) if isinstance(leaf, Tensor)]

        return run


CPU, ON_DEVICE = Place("the CPU"), Place(f"the {DEVICE} device", DEVICE)
ENGINES = [Place(f"the {engine} engine", engine=engine) for engine in ("native", "onednn", "aten")]


def as_arguments(inputs: Tensor | Sequence[Any]) -> tuple[Any, ...]:
    return (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)


def worst_element(actual: Tensor, expected: Tensor, rtol: float, atol: float) -> tuple[int, ...] | None:
    """The index of the element that is furthest outside the tolerance, if any is. NaN equals NaN."""
    actual, expected = (t.detach().to(torch.promote_types(t.dtype, torch.float64)) for t in (actual, expected))
    wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    excess = ((actual - expected).abs() - rtol * expected.abs()).nan_to_num(torch.inf)
    return tuple(map(int, torch.unravel_index(excess.masked_fill(~wrong, -torch.inf).argmax(), wrong.shape)))

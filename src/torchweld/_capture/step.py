"""A training step as one function: forward, a pause in which the caller works out its loss, and backward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from .._torch import current_dispatch_mode
from .dependencies import autograd_nodes
from .errors import Uncapturable
from .trace import Function, Output, Trace, flatten
from .tracer import Tracer


@dataclass(frozen=True)
class StepFunction:
    """At the pause it hands over the new values of what forward writes, then forward's results.

    It takes back a gradient for each result in `graded`, and returns one or None for each input and state tensor.
    """

    function: Function
    forward: Trace  # of the function alone
    graded: tuple[int, ...]  # indices among the output's leaves

    def __call__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor], module_path: list[str] | None) -> Any:
        tracer = current_dispatch_mode()
        assert isinstance(tracer, Tracer)
        values = [value.clone() if at in self.forward.written else value for at, value in enumerate((*inputs, *state))]
        leaves, _ = flatten(self.function(values[: len(inputs)], values[len(inputs) :], module_path))
        results = [leaves[index] for index in self.graded]
        for node in autograd_nodes(result.grad_fn for result in results):
            _check_traceable(node)
            path = tracer.paths_of_gradients.get(_torch.sequence_number_of(node), "")
            node.register_prehook(lambda _, path=path: tracer.module_path.__setitem__(-1, path))
        handed = [values[at] for at in self.forward.written] + [leaves[at] for at in result_indices(self.forward)]
        gradients = tracer.pause(handed, results)
        sources = [value for value in values if torch.is_tensor(value) and value.requires_grad]
        with torch.autocast("cpu", enabled=False):
            found = dict(zip(map(id, sources), torch.autograd.grad(results, sources, gradients, allow_unused=True)))
        return [_laid_out_as(value, found.get(id(value))) for value in values]


def result_indices(forward: Trace) -> list[int]:
    return [index for index, leaf in enumerate(forward.outputs) if isinstance(leaf, Output) and leaf.is_result]


def _laid_out_as(source: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd keeps a gradient that has its tensor's strides, and copies any other."""
    return None if gradient is None else torch.empty_like(source).copy_(gradient)


def _check_traceable(node: object) -> None:
    """An operator's registered gradient is made of operators. A Function's may do anything."""
    function = _torch.function_behind(node)
    if function and not function.__module__.startswith(("torch._library.", "torchweld.")):
        raise Uncapturable(f"the backward of {function.__name__} is Python code")

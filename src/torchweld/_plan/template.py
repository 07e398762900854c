"""A plan over symbolic sizes. It gives the plan for any sizes at which the engines would take the same branches."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from .._backends.constants import Constants
from .._backends.planner import Evaluator
from .._backends.symbols import Symbols
from .._ir.sizes import SizeValues
from .._runtime.symbolic import resolved
from .._settings import Settings
from .._system import thread_count
from .plan import Plan
from .stencils import Stencils


class Template:
    def __init__(
        self,
        graph: Graph,
        values: Sequence[object],
        settings: Settings,
        constants: Constants,
        example: SizeValues,
        stencils: Stencils,
    ) -> None:
        symbols = Symbols(example)
        self.plan = Plan(graph, dict(enumerate(values)), settings, constants, example, stencils.apart(), symbols)
        self.plan.drop_sized_values()
        self._names, self._assumed = list(example.symbols), symbols.assumed
        self.recording, self._replay = symbols.recording, symbols.recording.compiled()

    def plan_for(self, values: Sequence[object], sizes: SizeValues, evaluator: Evaluator) -> Plan | None:
        if self.plan.machine.threads != thread_count():
            return None

        def tensor_of(node: Node) -> torch.Tensor:
            return values[node.meta["position"]] if node.op == "placeholder" else evaluator(node)

        free = [tensor_of(each.node).stride(axis) for each in self._assumed for axis in each.free_axes]
        numbers = self._replay(*map(sizes.symbols.__getitem__, self._names), *free)
        if numbers is None:
            return None
        for node, shape, strides, _ in self._assumed:
            tensor = tensor_of(node)
            if tensor.shape != resolved(shape, numbers) or not _has_strides(tensor, resolved(strides, numbers)):
                return None
        return self.plan.resized(numbers, sizes, evaluator)


def _has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    real = tensor.stride()
    return real == strides or all(size == 1 or a == b for size, a, b in zip(tensor.shape, real, strides))

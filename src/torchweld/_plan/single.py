"""One layer outside any graph, for eager code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._backends.constants import Constants
from .._codegen.formula import Formula
from .._ir.graph import Level, Spec, add_node
from .._ir.sizes import SizeValues
from .._settings import Settings
from .plan import Plan

_MAX_PLANS = 16


class Single:
    """A contraction with a weight that no longer changes. The result comes in the layout that suits the engine."""

    def __init__(self, operator: Callable[..., Tensor], weight: Tensor, settings: Settings) -> None:
        self._operator, self._weight, self._settings = operator, weight, settings
        self._constants = Constants({0: (weight, object())})
        self._plans: dict[Hashable, Plan] = {}

    def plan(
        self,
        x: Tensor,
        epilogue: Formula,
        operands: Sequence[Tensor],
        rest: tuple[Any, ...],
        result: Spec,
        options: Mapping[str, Any],
    ) -> Plan:
        """It runs on `[None, x, *operands]`."""
        tensors = [self._weight, x, *operands]
        key = torch.get_num_threads(), epilogue, rest, *[(t.dtype, t.shape, t.stride()) for t in tensors[1:]]
        plan = self._plans.get(key)
        if plan is None:
            graph = Graph()
            weight, source, *others = (
                _placeholder(graph, position, tensor, not position) for position, tensor in enumerate(tensors)
            )
            node = add_node(graph, self._operator, (source, weight, None, epilogue, others, *rest), result, {}, options)
            graph.output([(node, None)])
            with torch.inference_mode(False), torch.no_grad():
                plan = Plan(graph, dict(enumerate(tensors)), self._settings, self._constants, SizeValues({}))
            self._plans = dict([*list(self._plans.items())[1 - _MAX_PLANS :], (key, plan)])
        return plan


def plan_alone(
    operator: Callable[..., Tensor], x: Tensor, rest: tuple[Any, ...], result: Spec, settings: Settings
) -> Plan:
    """For an operator on one tensor. It runs on `[x]`."""
    graph = Graph()
    graph.output([(add_node(graph, operator, (_placeholder(graph, 0, x, False), *rest), result, {}, {}), None)])
    with torch.inference_mode(False), torch.no_grad():
        return Plan(graph, {0: x}, settings, Constants({}), SizeValues({}))


def _placeholder(graph: Graph, position: int, tensor: Tensor, is_constant: bool) -> Node:
    node = graph.placeholder(f"tensor{position}")
    level = Level.CONSTANT if is_constant else Level.RUNTIME
    node.meta.update(spec=Spec(tuple(tensor.shape), tensor.dtype), position=position, level=level, operators=())
    return node

"""One trace of a function, fused, with the constants that were made from its weights."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .._backends.constants import Constants
from .._capture.adapters import to_host
from .._capture.trace import Output, Trace
from .._ir import compute
from .._ir.graph import Level, Spec, is_constant, level_of
from .._passes import pipeline
from .._plan.stencils import Stencils
from .._settings import Settings
from .._training.steps import Graded, StepTrace
from .guards.weights import WeightGuard
from .io.result_layouts import GapCheck
from .io.results import builder_of


def description_of(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _is_read_in_place(placeholder: Node) -> bool:
    """Whether every step that uses the weight reads its own memory, as a look-up in an embedding table does."""
    return all(
        (user.target is compute.map_reduce or "reason" in user.meta) and level_of(user) is Level.RUNTIME
        for user in placeholder.users
    )


class Weights:
    """A trace's constants, for as long as the weights keep their values."""

    def __init__(self, positions: Sequence[int], tensors: Sequence[torch.Tensor], graph: Graph) -> None:
        self.stencils = Stencils(graph)
        copied = {node.meta["position"] for node in graph.find_nodes(op="placeholder") if not _is_read_in_place(node)}
        self.ids = list(map(id, tensors))
        self.guard = WeightGuard(tensors, [at in copied for at in positions])
        self.constants = Constants(dict(zip(positions, zip(map(to_host, tensors), self.guard.stamps))))


class Variant:
    def __init__(
        self, traced: Trace, kind: Hashable, inputs: int, state: Sequence[torch.Tensor], settings: Settings
    ) -> None:
        self.trace, self.kind, self.graph = traced, kind, pipeline.fuse(traced.graph, settings)
        self.descriptions = [description_of(tensor) for tensor in (*state, *traced.found)]
        placeholders = traced.graph.find_nodes(op="placeholder")
        self.constant_positions = [node.meta["position"] for node in placeholders if is_constant(node)]
        self.steps: dict[Graded, list[StepTrace]] = {}
        self.weights: Weights | None = None
        self.build = builder_of(traced.structure)
        self.gaps = GapCheck(traced)
        self.mismatch = ""  # with eager at the first call, after which it is never used
        self.is_retargeted = False  # so the weights' constants belong to an earlier graph
        self.differentiable = any(isinstance(leaf, Output) and leaf.requires_grad for leaf in traced.outputs)

    def values_of(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> list[Any]:
        return [*inputs, *state, *self.trace.found]

    def constants_among(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if len(self.constant_positions) == len(state) and not self.trace.found:
            return state
        values = self.values_of(inputs, state)
        return [values[at] for at in self.constant_positions]

    def describes(self, state: Sequence[torch.Tensor]) -> bool:
        """Whether the weights still have the dtypes and the geometry that they were traced with."""
        return self.descriptions == list(map(description_of, (*state, *self.trace.found)))

    def has_halves(self) -> bool:
        """Whether eager rounds some value to fewer than 32 bits, where a fused kernel may keep more."""
        specs = (node.meta.get("spec") for node in self.trace.graph.nodes)
        return any(
            isinstance(spec, Spec) and spec.dtype.is_floating_point and spec.dtype.itemsize < 4 for spec in specs
        )

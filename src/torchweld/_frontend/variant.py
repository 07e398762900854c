"""One trace of a function, fused, with the constants that were made from its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .._backends.constants import Weight
from .._capture.adapters import to_host
from .._capture.trace import Output, Trace
from .._codegen import debug
from .._ir import compute
from .._ir.graph import Input, Level, Spec, is_constant, level_of
from .._ir.printing import text_of
from .._passes import pipeline
from .._plan.executable import Executable
from .._plan.running import plain_torch
from .._settings import Settings
from .._training.steps import JointGraphs
from .guards.weights import WeightGuard
from .io.result_layouts import GapCheck
from .io.results import builder_of
from .keys import Kind, description_of


def _is_read_in_place(placeholder: Node) -> bool:
    """Whether every step that uses the weight reads its own memory, as a look-up in an embedding table does."""
    return all(
        (user.target in (compute.map_reduce, compute.bags) or "reason" in user.meta) and level_of(user) is Level.RUNTIME
        for user in placeholder.users
    )


class Variant:
    def __init__(self, traced: Trace, kind: Kind, state: Sequence[torch.Tensor], settings: Settings) -> None:
        self.trace, self.kind = traced, kind
        debug.show("graph", "traced", lambda: text_of(traced.graph))
        self.descriptions = [description_of(tensor) for tensor in (*state, *traced.found)]
        placeholders = traced.graph.find_nodes(op="placeholder")
        self.constant_positions = [node.meta["position"] for node in placeholders if is_constant(node)]
        self.build = builder_of(traced.structure)
        self.gaps = GapCheck(traced)
        self.mismatch = ""  # with eager at the first call, after which it is never used
        self.differentiable = any(isinstance(leaf, Output) and leaf.requires_grad for leaf in traced.outputs)
        self.outdated: Executable | None = None  # it lives until the next plan, which finds its packed weights again
        self.weight_ids: list[int] = []  # of those that constants were last made from
        self._fuse(settings)

    def _fuse(self, settings: Settings) -> None:
        self.graph = pipeline.fuse(self.trace.graph, settings)
        self.executable, self.joint_graphs = Executable(self.graph, settings), JointGraphs(settings)
        self.appender: Any = None  # its twin that appends to a cache in place, or False if it can have none
        self.weights: WeightGuard | None = None  # holds while the constants are current
        placeholders = self.graph.find_nodes(op="placeholder")
        copied = {node.meta["position"] for node in placeholders if not _is_read_in_place(node)}
        self._copied = [at in copied for at in self.constant_positions]

    def retarget(self, settings: Settings) -> None:
        self.outdated = self.outdated or self.executable
        self._fuse(settings)

    def follow_weights(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> WeightGuard:
        """Brings the constants up to date. The caller holds a lock."""
        tensors = self.constants_among(inputs, state)
        if self.weights is None or not self.weights.holds(tensors):
            self.weights, self.weight_ids = None, list(map(id, tensors))
            with plain_torch():
                weights = WeightGuard(tensors, self._copied)
                stamped = map(Weight, map(to_host, tensors), weights.stamps)
                self.executable.update(dict(zip(self.constant_positions, stamped)))
            self.weights = weights  # last, since other threads take it to mean that the plans are current
        return self.weights

    def executables(self) -> list[Executable]:
        twins = self.appender.variant.executables() if self.appender else []
        return [self.executable, *twins, *self.joint_graphs.executables()]

    def values_of(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> list[Any]:
        return [*inputs, *state, *self.trace.found]

    def constants_among(self, inputs: Sequence[Input], state: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if len(self.constant_positions) == len(state) and not self.trace.found:
            return state
        values = self.values_of(inputs, state)
        return [values[at] for at in self.constant_positions]

    def describes(self, state: Sequence[torch.Tensor]) -> bool:
        """Whether the weights still have the dtypes and the geometry that they were traced with."""
        weights = self.weights
        if weights and len(self.constant_positions) == len(self.descriptions) and weights.is_untouched():
            return True
        return self.descriptions == list(map(description_of, (*state, *self.trace.found)))

    def has_halves(self) -> bool:
        """Whether eager rounds some value to fewer than 32 bits, where a fused kernel may keep more."""
        specs = (node.meta.get("spec") for node in self.trace.graph.nodes)
        return any(
            isinstance(spec, Spec) and spec.dtype.is_floating_point and spec.dtype.itemsize < 4 for spec in specs
        )

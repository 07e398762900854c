"""A fused graph with its packed weights and its plans. Whatever runs a graph runs it through this."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph

from .._backends.constants import Constants, Weight
from .._ir.sizes import SizeValues
from .._runtime.forks import new_lock
from .._runtime.program import release_workspaces_with
from .._settings import Settings
from .plan import Plan
from .running import plain_torch
from .stencils import Stencils
from .store import PlanStore


def geometry_of(values: Sequence[Any]) -> Hashable:
    """All that a plan is made for, beside its graph."""
    key: list[Any] = [torch.get_num_threads()]
    for value in values:
        key.append((value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value)
    return tuple(key)


class Executable:
    """It has three phases. Create packs weights and compiles kernels, each when a plan first needs it. Reshape gives
    the plan for some sizes. Run is `Plan.run`.
    """

    def __init__(self, graph: Graph, settings: Settings, weights: Constants | None = None) -> None:
        self.graph, self.settings, self.constants = graph, settings, weights or Constants({})
        self.plans = PlanStore()
        self._stencils = Stencils(graph)
        self._lock = new_lock()
        release_workspaces_with(self)

    def plan_for(self, values: Sequence[Any], sizes: SizeValues | None = None) -> Plan:
        """`values` is indexed by the placeholders' positions. Raises RunInEager if these sizes have no program."""
        key = geometry_of(values)
        plan = self.plans.get(key)
        if plan is None:
            with self._lock:
                plan = self.keep(key, self.reshape(values, sizes))
        return plan

    def reshape(self, values: Sequence[Any], sizes: SizeValues | None = None) -> Plan:
        """A new plan, which is not kept. Only the dtypes and the geometry of the run-time values matter."""
        with self._lock, plain_torch():
            given = dict(enumerate(values))
            return Plan(self.graph, given, self.settings, self.constants, sizes or SizeValues({}), self._stencils)

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        with self._lock:
            if self.plans.get(key) is not plan:
                self.plans.add(key, plan)
        return plan

    def update(self, weights: Mapping[int, Weight]) -> None:
        """Packs the changed weights again, and points the plans at the new copies."""
        with self._lock, plain_torch():
            are_kept = False
            try:
                changed = self.constants.update(weights)
                are_kept = self.constants.refresh() and all(plan.relink(changed) for plan in self.plans.values())
            finally:
                if not are_kept:
                    self.constants.forget_uses()
                    self.plans, self._stencils = PlanStore(), Stencils(self.graph)

"""A fused graph with its packed weights and its plans. Whatever runs a graph runs it through this."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch.fx import Graph

from .._backends.constants import Constants, RunInEager, Weight
from .._backends.planner import Evaluator
from .._codegen import debug
from .._ir.printing import text_of
from .._ir.sizes import SizeValues
from .._progress import PACKING, PLANNING, working
from .._runtime.forks import new_lock
from .._runtime.program import release_workspaces_with
from .._settings import Settings
from .plan import Plan
from .running import plain_torch
from .stencils import Stencils
from .store import PlanStore
from .template import Template

_FREE_TEMPLATES = 8  # each further one is earned by a plan that came from another
_MAX_TEMPLATES = 64
_log = logging.getLogger("torchweld")


def geometry_of(values: Sequence[object]) -> Hashable:
    """All that a plan is made for, beside its graph."""
    key: list[Hashable] = [torch.get_num_threads()]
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
        self.templates: list[Template] = []  # from the last used
        self._stencils = Stencils(graph)
        self._has_planned = False  # most models meet one size alone, so the first plan is made for just that
        self._credit = _FREE_TEMPLATES
        self._lock = new_lock()
        release_workspaces_with(self)
        debug.show("graph", "fused", lambda: text_of(graph))

    def plan_for(self, values: Sequence[object], sizes: SizeValues | None = None) -> Plan:
        """`values` is indexed by the placeholders' positions. Raises RunInEager if these sizes have no program."""
        key = geometry_of(values)
        plan = self.plans.get(key)
        if plan is None:
            with self._lock:
                plan = self.keep(key, self.reshape(values, sizes))
        return plan

    def reshape(self, values: Sequence[object], sizes: SizeValues | None = None) -> Plan:
        """A new plan, which is not kept. Only the dtypes and the geometry of the run-time values matter."""
        sizes = sizes or SizeValues({})
        with self._lock, working("Planning", PLANNING, self.settings.spent), plain_torch():
            plan = self._resized(values, sizes) if sizes.symbols and self._has_planned else None
            self._has_planned = True
            given = dict(enumerate(values))
            plan = plan or Plan(self.graph, given, self.settings, self.constants, sizes, self._stencils)
        debug.show("plan", "from a template" if plan.origin else "for these sizes alone", plan.text)
        return plan

    def _resized(self, values: Sequence[object], sizes: SizeValues) -> Plan | None:
        """From a template, which is made now if none fits and they have been worth making."""
        evaluator = Evaluator(self.constants, sizes)
        for at, template in enumerate(self.templates):
            if plan := template.plan_for(values, sizes, evaluator):
                self.templates.insert(0, self.templates.pop(at))
                self._credit += 1
                return plan
        if self._credit < 1 or len(self.templates) >= _MAX_TEMPLATES:
            return None
        self._credit -= 1
        try:
            template = Template(self.graph, values, self.settings, self.constants, sizes, self._stencils)
        except RunInEager:
            raise
        except Exception as error:  # plain sizes serve for anything, and show a true error again
            _log.debug("each new size needs a plan of its own: %r", error)
            self._credit = 0
            return None
        self.templates.insert(0, template)
        debug.show("plan", "a new template", template.recording.source)
        return template.plan_for(values, sizes, evaluator)

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        with self._lock:
            if self.plans.get(key) is not plan:
                self.plans.add(key, plan)
        return plan

    def update(self, weights: Mapping[int, Weight]) -> None:
        """Packs the changed weights again, and points the plans at the new copies."""
        with self._lock, working("Packing weights", PACKING, self.settings.spent), plain_torch():
            are_kept = False
            try:
                changed = self.constants.update(weights)
                are_kept = self.constants.refresh() and all(plan.relink(changed) for plan in self.plans.values())
                for template in self.templates if are_kept else ():
                    template.plan.program = template.plan.program.relinked({})
            finally:
                if not are_kept:
                    self.constants.forget_uses()
                    self.plans, self.templates, self._stencils = PlanStore(), [], Stencils(self.graph)

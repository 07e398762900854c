"""The plans of one graph, bounded in number and in memory, with the time that each node has taken."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeAlias

import numpy as np

from .plan import Placement, Plan

MAX_PLANS = 256
_MAX_BYTES = 32 << 20
_LEAST_PLANS = 8  # however large they are

# For each node and engine, where it last ran and its seconds so far.
Times: TypeAlias = dict[Hashable, tuple[Placement, float]]


def _add_times(times: Times, plan: Plan, seconds: np.ndarray) -> None:
    for placed in plan.placements if seconds.any() else ():
        key = placed[:3]
        earlier = times.get(key)
        times[key] = placed, sum(seconds[placed.steps].tolist(), earlier[1] if earlier else 0.0)


class PlanStore(dict[Hashable, Plan]):
    """From the oldest. Any thread may read; one at a time may change it."""

    def __init__(self) -> None:
        super().__init__()
        self._nbytes = 0
        self._past: Times = {}
        self._past_by_origin: dict[Plan, np.ndarray] = {}

    def add(self, key: Hashable, plan: Plan) -> None:
        if key in self:
            self._retire(key)
        self[key] = plan
        self._nbytes += plan.nbytes
        while len(self) > MAX_PLANS or (self._nbytes > _MAX_BYTES and len(self) > _LEAST_PLANS):
            self._retire(next(iter(self)))

    def _retire(self, key: Hashable) -> None:
        plan = self.pop(key)
        self._nbytes -= plan.nbytes
        if plan.origin:  # its steps are the origin's, which makes this quick
            self._past_by_origin[plan.origin] = self._past_by_origin.get(plan.origin, 0) + plan.program.seconds()
        else:
            _add_times(self._past, plan, plan.program.seconds())

    def times(self) -> Times:
        times = dict(self._past)
        for origin, seconds in list(self._past_by_origin.items()):
            _add_times(times, origin, seconds)
        for plan in list(self.values()):
            _add_times(times, plan, plan.program.seconds())
        return times

"""The routing of a mixture's tokens on generated kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch.fx import Node

from ..._ir import routing
from ..._kernels.routing import launch_counting_sort, launch_top_places
from ..._runtime.views import View
from ..planner import Planner


@functools.cache
def _among_equals(width: int, count: int) -> View:
    return View.of_constant(torch.zeros(width, device="cpu").topk(count).indices)


def _top_places(planner: Planner, node: Node, x: Node, count: int, is_exact: bool) -> View:
    scores, places = planner.dense(x), planner.new(node)
    among_equals = _among_equals(scores.shape[-1], count)
    planner.steps.append(launch_top_places(planner.machine, scores, places, among_equals, is_exact))
    return places


def _counting_sort(planner: Planner, node: Node, keys: Node, bins: int) -> View:
    source, result = planner.dense(keys), planner.new(node)
    planner.steps.append(launch_counting_sort(source, result, bins))
    return result


PLANS: dict[object, Callable[..., View]] = {routing.top_places: _top_places, routing.counting_sort: _counting_sort}

"""The engine that takes every node: torch runs it, between native runs."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._fused.graph import Level, Spec, leaves, level_of
from .._fused.movement import with_strides
from .._runtime.views import View, dense_strides
from .constants import Refusal
from .planner import Planner, is_dense

NAME = "aten"


def decline(planner: Planner, node: Node) -> None:
    return None


def plan(planner: Planner, node: Node) -> Any:
    template = planner.sizes.within((node.args, node.kwargs))
    sources = [leaf for leaf in leaves(template) if isinstance(leaf, Node)]
    layouts = node.meta.get("input_strides") or [None] * len(sources)
    reads = [_as_eager_has_it(planner, source, layout) for source, layout in zip(sources, layouts)]
    spec = node.meta["spec"]
    single = spec is None or isinstance(spec, Spec)
    results = [each and result_view(planner, each) for each in ([spec] if single else spec)]
    target: Any = node.target

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        args, kwargs = map_arg(template, lambda _: next(remaining))  # type: ignore[misc]
        returned = target(*args, **kwargs)
        return [conform(tensor, view) for tensor, view in zip([returned] if single else returned, results) if view]

    planner.call(function, reads, [view.buffer for view in results if view])
    return results[0] if single else results


def _as_eager_has_it(planner: Planner, source: Node, layout: Any) -> View:
    view = planner.view(source)
    if layout is None or level_of(source) is not Level.RUNTIME:
        return view
    strides = planner.sizes.shape(layout)
    return planner.laid_out(view, strides) if is_dense(view.shape, strides) else view


def result_view(planner: Planner, spec: Spec) -> View:
    shape = planner.sizes.shape(spec.shape)
    strides = planner.sizes.shape(spec.strides or dense_strides(shape))
    return planner.external(spec.dtype, shape, strides if is_dense(shape, strides) else dense_strides(shape))


def conform(tensor: torch.Tensor | None, view: View) -> torch.Tensor:
    """Later kernels trust the planned view, so a result is held to it."""
    if tensor is None or tensor.shape != view.shape or tensor.dtype != view.dtype:
        return _Unreadable(view)  # type: ignore[return-value]
    return with_strides(tensor.resolve_neg(), view.strides)


class _Unreadable:
    """Stands for a result that differs from what tracing foresaw. Workspaces do that, and nothing reads them."""

    def __init__(self, view: View) -> None:
        self._foreseen = view.dtype, view.shape

    def __getattr__(self, name: str) -> Any:
        raise Refusal(f"an operator's result is not the {self._foreseen} that tracing foresaw")

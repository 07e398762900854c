"""The engine that takes every node: torch runs it, between native runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._ir.graph import Sizes, Spec, leaves
from .._ir.movement import with_strides
from .._runtime.views import View, dense_strides
from . import generators
from .constants import RunInEager
from .planner import Planner, is_dense

NAME = "aten"


def decline(planner: Planner, node: Node) -> None:
    return None


def plan(planner: Planner, node: Node) -> Any:
    template = planner.sizes.within((node.args, node.kwargs))
    sources = [leaf for leaf in leaves(template) if isinstance(leaf, Node)]
    layouts = node.meta.get("input_strides") or [None] * len(sources)
    reads = [_as_eager_has_it(planner, node, source, layout) for source, layout in zip(sources, layouts)]
    spec = node.meta["spec"]
    single = spec is None or isinstance(spec, Spec)
    # Workspaces differ from what tracing foresaw, and nothing reads them.
    read = {0} if single else {user.args[1] for user in node.users}
    specs = enumerate([spec] if single else spec)
    results = [result_view(planner, each) if each and position in read else None for position, each in specs]
    target: Any = node.target

    def function(template: Any, results: Sequence[View | None], *tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(tensors)
        args, kwargs = map_arg(template, lambda _: next(remaining))  # type: ignore[misc]
        try:
            returned = generators.call(target, args, kwargs)
        except Exception as error:
            if node.meta.get("reason") == "calibration":  # a step that eager does not have
                raise
            # Eager raises it again, inside the model, which may catch it.
            raise RunInEager(f"{' + '.join(node.meta['operators'])} raised {type(error).__name__}") from None
        return [conform(tensor, view) for tensor, view in zip([returned] if single else returned, results) if view]

    planner.call(function, reads, [view.buffer for view in results if view], sized=(template, results))
    return results[0] if single else results


def _as_eager_has_it(planner: Planner, node: Node, source: Node, layout: Sizes | None) -> View:
    view = planner.view(source)
    if layout is None:
        return view
    strides = planner.sizes.shape(layout)
    if is_dense(view.shape, strides):
        return planner.laid_out(view, strides)
    if node.target is torch.ops.aten.normal_functional.default:
        raise RunInEager("normal_ draws by another method into a tensor with gaps")
    if node.meta.get("has_effect") and all(strides):  # random numbers are drawn in the order of memory
        return planner.laid_out(view, dense_strides(view.shape, view.restride(view.shape, strides).order))
    return view


def result_view(planner: Planner, spec: Spec) -> View:
    shape = planner.sizes.shape(spec.shape)
    strides = planner.sizes.shape(spec.strides or dense_strides(shape))
    return planner.external(spec.dtype, shape, strides if is_dense(shape, strides) else dense_strides(shape))


def conform(tensor: torch.Tensor | None, view: View) -> torch.Tensor:
    """Later kernels trust the planned view, so a result is held to it."""
    if tensor is None or tensor.shape != view.shape or tensor.dtype != view.dtype:
        raise RunInEager(f"an operator's result is not the {view.dtype} of the shape {view.shape} that tracing foresaw")
    return with_strides(tensor.resolve_neg(), view.strides)

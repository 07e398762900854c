"""Writes the captured ATen operators as fused operators. What no rule takes stays, with the reason."""

from __future__ import annotations

import functools
import operator
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ..._codegen.formula import DTYPES
from ..._ir.graph import Level, Sizes, Spec, add_node, dtype_of, leaves, level_of, shape_of, spec_of

# These register the rules.
from . import (  # noqa: F401
    elementwise,
    experts,
    gradients,
    indexing,
    layers,
    norms,
    recurrent,
    reductions,
    resampling,
    sampling,
    views,
)
from .builder import EFFECT_RULES, FREE_RULES, RULES, Builder, Declined, first_spec

_SKIP_EMPTY_INPUTS = indexing.cat, gradients.batch_norm


def lower(captured: Graph) -> Graph:
    graph = Graph()
    lowered: dict[Node, Any] = {}
    for node in captured.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), lowered.__getitem__)  # type: ignore[misc]
        if node.op == "placeholder":
            lowered[node] = graph.node_copy(node)
        elif node.op == "output":
            graph.output(args[0])
        elif node.target is operator.getitem and not isinstance(args[0], Node):
            lowered[node] = args[0][args[1]]
        else:
            try:
                lowered[node] = _apply_rule(graph, node, args, kwargs)
            except Declined as reason:
                lowered[node] = _keep(graph, node, args, kwargs, str(reason))
    return graph


def _apply_rule(graph: Graph, node: Node, args: Any, kwargs: Any) -> Any:
    rule = RULES.get(node.target) or RULES.get(getattr(node.target, "overloadpacket", None))
    rule = rule or RULES.get(str(node.target))  # an operator of our own may not be registered yet
    if node.meta.get("has_effect") and rule not in EFFECT_RULES:
        raise Declined("draws random numbers or may have side effects")
    if rule is None:
        raise Declined("no kernel for this operator")
    if rule not in FREE_RULES:
        inputs = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, Node)]
        is_known = rule not in EFFECT_RULES and all(level_of(source) is not Level.RUNTIME for source in inputs)
        if is_known and not indexing.is_wide_look_up(node.target, inputs):
            raise Declined("known before the call")
        first: Spec = first_spec(node.meta["spec"])
        # A constant with no axes is a wrapped Python number, which takes on the others' dtype.
        dtypes = [dtype_of(source) for source in inputs if shape_of(source) or level_of(source) is Level.RUNTIME]
        for dtype in (*dtypes, first.dtype):
            if dtype not in DTYPES:
                raise Declined(f"no kernel for {dtype}")
        if rule not in _SKIP_EMPTY_INPUTS and any(map(_is_empty, (first.shape, *map(shape_of, inputs)))):
            raise Declined("a tensor is empty")
    return rule(Builder(graph, node, is_captured=True), *args, **kwargs)


@functools.lru_cache(maxsize=256)  # sympy is slow to compare with an int
def _is_empty(shape: Sizes) -> bool:
    return 0 in shape


def _keep(graph: Graph, node: Node, args: object, kwargs: object, reason: str) -> Node:
    kept = add_node(graph, node.target, args, node.meta["spec"], node.meta, kwargs)  # type: ignore[arg-type]
    kept.meta.update(reason=reason, has_effect=node.meta.get("has_effect", False))
    if kept.meta["has_effect"]:
        kept.meta["level"] = Level.RUNTIME
    if node.target is not operator.getitem:
        # Some operators depend on the layout, so they get their inputs in eager's.
        sources = [leaf for leaf in leaves(node.args, node.kwargs) if isinstance(leaf, Node)]
        kept.meta["input_strides"] = [spec_of(source).strides for source in sources]
    return kept

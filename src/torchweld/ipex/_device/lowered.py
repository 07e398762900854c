"""One ATen operator through the whole pipeline. Every tensor is a run-time operand, so its values may change."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._backends.constants import Constants
from ..._ir.graph import Level, Spec, add_node
from ..._ir.sizes import SizeValues
from ..._passes import pipeline
from ..._plan.plan import Plan
from ..._settings import Settings
from .._amp.switches import switches
from .inference import Geometry, described, infer_output
from .layers import host_isa
from .memory import adopted, in_any_layout
from .operands import are_float32, tensors_in


def _spec(geometry: Geometry) -> Spec:
    return Spec(tuple(geometry.shape), geometry.dtype, geometry.strides)


@functools.lru_cache(maxsize=256)
def _plan(op: Any, args: tuple[Any, ...], results: tuple[Geometry | None, ...], threads: int) -> Plan | None:
    """`args` has a Geometry for each tensor. None if any part would run in ATen."""
    graph, origin, examples = Graph(), {"operators": (op.overloadpacket.__name__,)}, {}

    def placeholder(position: int, geometry: Geometry) -> Node:
        examples[position] = torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype, device="meta")
        node = graph.placeholder(f"tensor{position}")
        node.meta.update(spec=_spec(geometry), position=position, level=Level.RUNTIME, module="", operators=())
        return node

    given = [placeholder(at, arg) if type(arg) is Geometry else arg for at, arg in enumerate(args)]
    specs = [result and _spec(result) for result in results]
    node = add_node(graph, op, given, specs if len(specs) > 1 else specs[0], origin)
    graph.output(
        [
            (add_node(graph, operator.getitem, (node, index), spec, origin) if len(specs) > 1 else node, spec.strides)
            for index, spec in enumerate(specs)
            if spec
        ]
    )
    settings = Settings(host_isa())
    with torch.inference_mode(False), torch.no_grad():
        plan = Plan(pipeline.fuse(graph, settings), examples, settings, Constants({}), SizeValues({}))
    return None if plan.fallback else plan


def run_lowered(op: Any, args: Sequence[Any], wanted: Sequence[bool] = (True,)) -> list[Tensor | None] | None:
    """The wanted results, with the CPU's strides. None unless generated kernels take the call."""
    usable = switches.auto_dnnl and host_isa() and any(wanted) and are_float32(tensors_in(args))
    reported = infer_output(op, args, {}) if usable else None
    if not reported:
        return None
    results = tuple(result if is_wanted else None for result, is_wanted in zip(reported, wanted))
    values = [in_any_layout(arg) if isinstance(arg, Tensor) else arg for arg in args]
    plan = _plan(op, described(values), results, torch.get_num_threads())
    if plan is None:
        return None
    computed = iter(plan.run(values))
    return [adopted(next(computed), is_dil=True) if is_wanted else None for is_wanted in wanted]

"""A short chain of ATen calls through the common passes, which fuse it and lower its precision.

A chain runs on host tensors: one for each tensor argument, in order, but for those that the call before gives.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._backends.constants import Constants, RunInEager, Weight
from ..._codegen.dots import has_bf16_dot
from ..._codegen.isa import Isa
from ..._frontend.python_runs import isa_or_warn
from ..._ir import compute
from ..._ir.graph import Level, Spec, add_node, nodes_of
from ..._passes import pipeline
from ..._passes.choices import Choice
from ..._plan.executable import Executable
from ..._plan.running import plain_torch
from ..._settings import Settings
from .._amp.int8 import InputRange, choose_int8
from .inference import Geometry, OperatorCall
from .operators import aten

Chain = tuple[OperatorCall, ...]
LayerPrecision = torch.dtype | InputRange  # a range stands for int8

WEIGHT_AT = {aten.convolution.default: 1, aten.mm.default: 1, aten.addmm.default: 2}  # the input comes just before
_MOST_CHAINS = 32  # that are kept for one weight


@functools.cache
def host_isa() -> Isa | None:
    return isa_or_warn()


def _spec(geometry: Geometry) -> Spec:
    return Spec(tuple(geometry.shape), geometry.dtype, geometry.strides)


def _wanted(call: OperatorCall) -> Sequence[int]:
    """The places of the results to compute."""
    if call.op is aten.convolution_backward.default:
        return [place for place, is_wanted in enumerate(call.args[-1]) if is_wanted]
    return [0]


def _captured(chain: Chain, packs: bool) -> Graph:
    """The graph that the tracer would record. With a packed weight, the result keeps the kernel's layout."""
    graph, results = Graph(), list[Node]()

    def argument(call: OperatorCall, place: int) -> object:
        if place == call.chained_at:
            return results[0]
        if type(call.args[place]) is not Geometry:
            return call.args[place]
        position = len(graph.find_nodes(op="placeholder"))
        level = Level.CONSTANT if packs and position == WEIGHT_AT[chain[0].op] else Level.RUNTIME
        node = graph.placeholder(f"tensor{position}")
        node.meta.update(spec=_spec(call.args[place]), position=position, level=level, module="", operators=())
        return node

    for call in chain:
        args = [argument(call, place) for place in range(len(call.args))]
        origin, specs = {"operators": (call.op.overloadpacket.__name__,)}, [r and _spec(r) for r in call.results]
        if len(specs) == 1:
            results = [add_node(graph, call.op, args, specs[0], origin)]
        else:
            node = add_node(graph, call.op, args, specs, origin)
            results = [add_node(graph, operator.getitem, (node, at), specs[at], origin) for at in _wanted(call)]
    graph.output([(node, None if packs else node.meta["spec"].strides) for node in results])
    return graph


def _choose(precision: LayerPrecision, packs: bool, graph: Graph, settings: Settings) -> None:
    """Rounding a weight at each call pays only with the dot instruction."""
    for layer in nodes_of(graph, compute.conv, compute.linear):
        if isinstance(precision, InputRange):
            choose_int8(layer, precision)
        elif precision == torch.bfloat16 and (packs or (settings.isa and has_bf16_dot(settings.isa))):
            layer.meta["choice"] = Choice("bf16")


@functools.lru_cache(maxsize=512)
def _fused(chain: Chain, precision: LayerPrecision, packs: bool) -> tuple[Graph, Settings]:
    settings = Settings(host_isa(), chooser=functools.partial(_choose, precision, packs))
    with plain_torch():
        return pipeline.fuse(_captured(chain, packs), settings), settings


@functools.lru_cache(maxsize=256)
def _without_weights(chain: Chain, precision: LayerPrecision) -> Executable:
    return Executable(*_fused(chain, precision, False))


class PackedWeight:
    """A weight that no longer changes, with an executable for each chain. They share its packed copies."""

    def __init__(self, host: Tensor) -> None:
        self._weight = Weight(host, object())
        self._executables: dict[tuple[Chain, LayerPrecision], Executable] = {}

    def executable(self, chain: Chain, precision: LayerPrecision) -> Executable:
        found = self._executables.get((chain, precision))
        if found is None:
            found = Executable(*_fused(chain, precision, True), Constants({WEIGHT_AT[chain[0].op]: self._weight}))
            kept = list(self._executables.items())[1 - _MOST_CHAINS :]
            self._executables = dict([*kept, ((chain, precision), found)])
        return found


def run_lowered(
    chain: Chain,
    tensors: Sequence[Tensor],
    weight: PackedWeight | None = None,
    precision: LayerPrecision = torch.float32,
) -> list[Tensor]:
    """The last call's wanted results. Without a packed weight, they have the CPU's strides."""
    executable = weight.executable(chain, precision) if weight else _without_weights(chain, precision)
    try:
        return executable.plan_for(tensors).run(tensors)
    except RunInEager:
        return run_on_cpu(chain, tensors)


def run_on_cpu(chain: Chain, tensors: Sequence[Tensor], before: Sequence[Tensor] = ()) -> list[Tensor]:
    """`before` has the results of the call that the chain follows, if there is one."""
    given, results = iter(tensors), list(before)
    for call in chain:
        args = [
            results[0] if place == call.chained_at else next(given) if type(arg) is Geometry else arg
            for place, arg in enumerate(call.args)
        ]
        result = call.op(*args)
        results = [result[place] for place in _wanted(call)] if isinstance(result, tuple) else [result]
    return results

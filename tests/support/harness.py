"""Checks one fused operator, on one engine, against its torch definition.

    check(compute.linear, x, constant(weight), None, SUM, [], isa=isa)

A plain tensor among the arguments is a run-time input, which keeps its strides.
"""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.fx import Graph
from torch.fx.node import map_aggregate

from tests.support.guards import Sentinels, guarded_copy
from torchweld._backends.constants import Constants
from torchweld._ir.graph import Level, Spec, add_node
from torchweld._ir.sizes import SizeValues
from torchweld._plan.plan import Plan
from torchweld._settings import Settings

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Outcome(NamedTuple):
    result: torch.Tensor
    plan: Plan


def constant(tensor):
    """Marks an argument as a weight."""
    return None if tensor is None else torch.nn.Parameter(tensor, requires_grad=False)


@contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same(actual, expected, tolerance=None):
    """NaN and infinity must lie in the same places. The tolerance is relative to the typical finite value."""
    if not expected.is_floating_point():
        return torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    tolerance = _TOLERANCES.get(expected.dtype, 1e-9) if tolerance is None else tolerance
    finite = expected[expected.isfinite()].double().abs()
    typical = min(finite.square().mean().sqrt().item(), 1e3) if finite.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def assert_same_bits(actual, expected):
    actual, expected = (tensor.nan_to_num(1234.0, torch.inf, -torch.inf) for tensor in (actual, expected))
    assert torch.equal(actual, expected)


def _graph_of(operator, args, spec):
    graph, tensors = Graph(), []

    def placeholder(value):
        if not isinstance(value, torch.Tensor):
            return value
        node = graph.placeholder(f"tensor{len(tensors)}")
        level = Level.CONSTANT if isinstance(value, torch.nn.Parameter) else Level.RUNTIME
        node.meta.update(spec=Spec(tuple(value.shape), value.dtype), position=len(tensors), level=level, operators=())
        tensors.append(guarded_copy(value))
        return node

    node = add_node(graph, operator, map_aggregate(args, placeholder), spec, {"operators": (operator.__name__,)})
    graph.output([(node, None)])
    return graph, tensors


def run(operator, *args, spec, isa, engine="native", threads=1, prepare=None, **settings):
    """Runs the operator between sentinels. `prepare(graph, settings)` may rewrite the graph first, as a pass does."""
    graph, tensors = _graph_of(operator, args, spec)
    chosen, sentinels = Settings(isa, engine, **settings), Sentinels()
    if prepare:
        prepare(graph, chosen)
    constants = Constants({position: (tensor, object()) for position, tensor in enumerate(tensors)})
    before = [tensor.clone() for tensor in tensors]
    with thread_count(threads), torch.no_grad():
        with sentinels.planning():
            plan = Plan(graph, dict(enumerate(tensors)), chosen, constants, SizeValues({}))
        with sentinels.running(plan.program):
            (result,) = plan.run(tensors)
    engines = {place.engine for place in plan.placements if place.node.target is operator}
    assert engines == {engine}, f"it ran on {engines}: {[place.reason for place in plan.placements]}"
    for tensor, original in zip(tensors, before):
        assert_same_bits(tensor, original)
    return Outcome(result, plan)


def check(operator, *args, threads=(1, 3), tolerance=None, expected=None, **options):
    """The result matches the definition, or `expected`, and is the same to the bit on each number of threads.

    `options` are those of `run`: `isa`, `engine`, `prepare` and the other fields of `Settings`.
    """
    expected = operator(*args) if expected is None else expected
    spec = Spec(tuple(expected.shape), expected.dtype)
    first, *others = (run(operator, *args, spec=spec, threads=count, **options) for count in threads)
    assert_same(first.result, expected, tolerance)
    for other in others:
        assert_same_bits(other.result, first.result)
    return first

"""Runs a saved graph in ATen, one operator after another. It is what eager is to a model that has its source."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._backends.planner import is_dense
from .._ir import movement
from .._ir.graph import Level, Sizes, Spec, arguments, frozen, level_of, spec_of
from .._ir.sizes import SizeValues
from .._ir.stored import STORED
from .._runtime.views import extent
from .format.errors import require


def _type_of(node: Node) -> Hashable:
    spec = node.meta["spec"]
    return tuple(spec) if isinstance(spec, list) else spec


def _zeros(spec: Spec) -> torch.Tensor:
    """NumPy's take no memory until they are written."""
    strides = spec.strides or ()
    memory = numpy.zeros(max(extent(spec.shape, strides), 1) * spec.dtype.itemsize, numpy.uint8)
    return torch.from_numpy(memory).view(spec.dtype).as_strided(spec.shape, strides)


class Interpreter:
    """It has what the frontend needs of a plan: `sizes` and `run`."""

    def __init__(self, graph: Graph, sizes: SizeValues, weight: Callable[[int], torch.Tensor], origin: str) -> None:
        """`weight` gives the tensor at a position where `run` gets None. `origin` names the file in errors."""
        self.sizes, self._graph, self._weight, self._origin = sizes, graph, weight, origin
        steps = [node for node in graph.nodes if node.op == "call_function"]
        self._steps = [(node, sizes.within((node.args, node.kwargs))) for node in steps]
        self._last_reader = {source: node for node in graph.nodes for source in node.all_input_nodes}

    def check(self, tensors: Sequence[object]) -> None:
        """That each node gives the type that the graph says.

        It is mostly enough to try one of each kind of node, on weights of zero. An error may come from those values,
        so the true ones then have the last word.
        """
        try:
            self._try_each_kind(tensors)
        except Exception:
            pass
        else:
            return
        self.run(tensors)

    def _try_each_kind(self, tensors: Sequence[object]) -> None:
        kinds: dict[Node, int] = {}
        numbers: dict[Hashable, int] = {}
        results: dict[int, Any] = {}
        distinct = []
        for node in self._graph.find_nodes(op="placeholder"):
            kinds[node] = numbers.setdefault(node if level_of(node) is Level.RUNTIME else spec_of(node), len(numbers))
        for node, template in self._steps:
            key = node.target, frozen(template, _type_of), _type_of(node), bool(node.users)
            if key not in numbers:
                distinct.append((node, template))
            kinds[node] = numbers.setdefault(key, len(numbers))
        last_reader = {kinds[source]: node for node, _ in distinct for source in node.all_input_nodes}

        def value_of(node: Node) -> Any:
            if kinds[node] not in results:
                given = tensors[node.meta["position"]] if node.op == "placeholder" else None
                results[kinds[node]] = _zeros(spec_of(node)) if given is None else self._as_traced(node, given)
            return results[kinds[node]]

        for node, template in distinct:
            if node.target not in STORED:  # their types were checked as they were read
                args, kwargs = map_arg(template, value_of)  # type: ignore[misc]
                results[kinds[node]] = self._as_traced(node, node.target(*args, **kwargs))
            for kind in {kinds[source] for source in node.all_input_nodes}:
                if last_reader[kind] is node:
                    results.pop(kind, None)

    def run(self, tensors: Sequence[object]) -> list[torch.Tensor]:
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            if node not in values:
                position = node.meta["position"]
                given = self._weight(position) if tensors[position] is None else tensors[position]
                values[node] = self._as_traced(node, given)
            return values[node]

        for node, template in self._steps:
            args, kwargs = map_arg(template, value_of)  # type: ignore[misc]
            values[node] = self._as_traced(node, node.target(*args, **kwargs))
            for source in node.all_input_nodes:
                if self._last_reader[source] is node:
                    del values[source]
        return [self._own(value_of(node), layout) for node, layout in arguments(self._graph.output_node())[0]]

    def _as_traced(self, node: Node, value: Any) -> Any:
        """Later views count on the traced strides. Results that nothing reads are workspaces, which may differ."""
        spec = node.meta["spec"]
        if not isinstance(spec, Spec) or not node.users:
            return value
        shape, strides = self.sizes.shape(spec.shape), self.sizes.shape(spec.strides or ())
        fits = isinstance(value, torch.Tensor) and (value.shape, value.dtype) == (shape, spec.dtype)
        require(fits, f"{self._origin}: {node.name} does not give the tensor that its graph describes")
        if value.stride() == strides or not is_dense(shape, strides):
            return value
        return movement.with_strides(value, strides)

    def _own(self, tensor: torch.Tensor, layout: Sizes) -> torch.Tensor:
        strides = None if layout is None else self.sizes.shape(layout)
        if strides is None or not is_dense(tensor.shape, strides):
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

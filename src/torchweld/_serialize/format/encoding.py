"""A trace as JSON. `decoding.py` is the way back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from ..._capture.trace import PLAIN_TYPES, Output, Shape
from ..._frontend.io.arguments import Slot
from ..._ir.graph import Spec, arguments
from ..._torch import pytree
from ..captures import Capture
from . import operators, sizes, values


def encode_capture(capture: Capture, name_of: Callable[[torch.Tensor], str]) -> dict[str, object]:
    """`name_of` adds a tensor to the file."""
    return _Encoder(capture, name_of).document()


class _Encoder:
    def __init__(self, capture: Capture, name_of: Callable[[torch.Tensor], str]) -> None:
        self._capture, self._name_of, traced = capture, name_of, capture.trace
        self._symbols = {name: index for index, name in enumerate(sorted(traced.guard.symbols))}
        self._sizes: dict[sympy.Basic, int] = {}
        self._types: dict[Spec, int] = {}
        returned = {leaf.position for leaf in traced.outputs if isinstance(leaf, Output) and not leaf.is_result}
        needed = {*range(len(capture.inputs)), *returned, *traced.written}
        given = traced.graph.find_nodes(op="placeholder")
        self._given = [node for node in given if node.users or node.meta["position"] in needed]
        self._given.sort(key=lambda node: node.meta["position"])
        self._steps = [node for node in traced.graph.nodes if node.op == "call_function"]
        self._numbers = {node: number for number, node in enumerate((*self._given, *self._steps))}
        self._positions = {node.meta["position"]: self._numbers[node] for node in self._given}

    def document(self) -> dict[str, object]:
        capture, traced, inputs = self._capture, self._capture.trace, len(self._capture.inputs)
        state = [*capture.state, *traced.found]
        args, kwargs = capture.template.fill([Slot(position) for position in range(inputs)])
        return {
            "args": self._value(list(args)),
            "kwargs": self._value(dict(kwargs)),
            "autocast": self._value(capture.autocast),
            "default_dtype": self._value(capture.default_dtype),
            "symbols": [traced.guard.symbols[name] for name in self._symbols],
            "guards": [self._value(condition) for condition in traced.guard.conditions],
            "example": capture.example,
            "inputs": [self._type(node.meta["spec"]) for node in self._given[:inputs]],
            "weights": [
                [self._name_of(state[node.meta["position"] - inputs]), self._type(node.meta["spec"])]
                for node in self._given[inputs:]
            ],
            "nodes": [self._node(node) for node in self._steps],
            "results": [
                [self._numbers[node], self._value(strides and tuple(strides))]
                for node, strides in arguments(traced.graph.output_node())[0]
            ],
            "written": [self._positions[position] for position in traced.written],
            "returns": self._returns(traced.outputs, traced.structure),
            # Last, since all of the above adds to them.
            "types": [
                [values.constant_name(spec.dtype), self._value(list(spec.shape)), self._value(list(spec.strides or ()))]
                for spec in self._types
            ],
            "sizes": [sizes.encode(size, self._symbols) for size in self._sizes],
        }

    def _node(self, node: Node) -> dict[str, object]:
        fields = {
            "op": operators.name_of(node.target),
            "args": self._value(list(node.args)),
            "type": self._type(node.meta["spec"]),
            "module": node.meta["module"],
            "source": list(node.meta["operators"]),
        }
        keywords = {key: self._value(value) for key, value in node.kwargs.items()}
        optional = {"kwargs": keywords, "effect": node.meta.get("has_effect")}
        return fields | {key: value for key, value in optional.items() if value}

    def _type(self, spec: Any) -> Any:
        if isinstance(spec, Spec):
            return self._types.setdefault(spec, len(self._types))
        return None if spec is None else [self._type(each) for each in spec]

    def _value(self, value: object) -> object:
        return values.encode(value, self._reference)

    def _reference(self, value: object) -> object:
        if isinstance(value, Node):
            return {"value": self._numbers[value]}
        if isinstance(value, sympy.Basic):
            return {"size": self._sizes.setdefault(value, len(self._sizes))}
        if isinstance(value, Slot):
            return {"input": value.position}
        if isinstance(value, torch.Tensor):
            return {"tensor": [self._name_of(value), self._type(Spec(tuple(value.shape), value.dtype, value.stride()))]}
        if isinstance(value, Shape):
            return {"sizes": self._value(list(value.sizes))}
        if isinstance(value, Output):
            view = value.view and self._value([list(value.view.shape), list(value.view.strides), value.view.offset])
            position = value.position if value.is_result else self._positions[value.position]
            return {"result" if value.is_result else "given": [position, view]}
        return None

    def _returns(self, leaves: Sequence[object], structure: pytree.TreeSpec) -> object:
        # The classes of results look at their fields, so what is not plain goes in as a tensor.
        marks = [leaf if isinstance(leaf, PLAIN_TYPES) else torch.empty(0) for leaf in leaves]
        marked = {id(mark): leaf for mark, leaf in zip(marks, leaves) if mark is not leaf}
        tree = pytree.tree_unflatten(marks, structure)
        return values.encode(tree, lambda value: self._reference(marked.get(id(value))))

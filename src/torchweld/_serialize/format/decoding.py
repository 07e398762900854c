"""A trace from its JSON, checked against the list of operators and the limits. No weight is read here."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ..._capture.symbols import ShapeGuard
from ..._capture.trace import Output, Shape, Trace
from ..._capture.tracer import Geometry
from ..._frontend.io.arguments import Slot
from ..._ir.graph import Level, Size, Spec, add_node
from ..._ir.sizes import SizeValues
from ..._ir.stored import STORED
from ..._runtime.views import extent
from ..._torch import pytree
from . import limits, operators, sizes, values
from .errors import entry, name, require, typed, within
from .weights import check_stored_weight

ReadLiteral = Callable[[str, Spec], torch.Tensor]


@dataclass(eq=False)
class SavedTrace:
    """Positions count the inputs, then the weights."""

    trace: Trace
    args: list[Any]  # with a Slot for each tensor
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    inputs: list[Spec]
    weights: list[tuple[str, Spec]]
    example: list[list[int]] | None  # the inputs' shapes in a call that the trace holds for

    def sizes_for(self, shapes: list[Any]) -> SizeValues | None:
        """None if the trace does not hold for inputs of these shapes."""
        if [len(shape) for shape in shapes] != [len(spec.shape) for spec in self.inputs]:
            return None
        guard = self.trace.guard
        known = SizeValues({symbol: shapes[position][axis] for symbol, (position, axis) in guard.symbols.items()})
        with contextlib.suppress(ArithmeticError):
            fits = all(known.shape(spec.shape) == tuple(shape) for spec, shape in zip(self.inputs, shapes))
            return known if fits and all(map(known, guard.conditions)) else None
        return None


def written_weights(document: Any) -> list[str]:
    inputs = len(document["inputs"])
    return [entry(document["weights"], at - inputs, "weight")[0] for at in document["written"] if at >= inputs]


def decode_trace(document: object, changing: Collection[str], read_literal: ReadLiteral) -> SavedTrace:
    """`changing` names the weights that any of the file's traces writes to."""
    return _Decoder(document, read_literal).saved_trace(changing)


class _Decoder:
    def __init__(self, document: Any, read_literal: ReadLiteral) -> None:
        self._document, self._graph = document, Graph()
        self._nodes: list[Node] = []
        self._symbols = [
            sympy.Symbol(sizes.symbol_name(index), integer=True, positive=True)
            for index in range(len(document["symbols"]))
        ]
        table = [sizes.decode(size, self._symbols) for size in document["sizes"]]
        self._size: dict[str, Callable[[Any], Any]] = {"size": lambda index: entry(table, index, "size")}
        self._types = [self._spec(*fields) for fields in document["types"]]
        self._in_nodes = self._size | {
            "value": lambda index: entry(self._nodes, index, "earlier value"),
            "tensor": lambda content: read_literal(content[0], self._fixed_type(content[1])),
        }

    def saved_trace(self, changing: Collection[str]) -> SavedTrace:
        document = self._document
        inputs = [entry(self._types, index, "type") for index in document["inputs"]]
        weights = [(name(key, "a weight's name"), self._fixed_type(index)) for key, index in document["weights"]]
        for spec in inputs:
            self._add_given(spec, Level.RUNTIME)
        for key, spec in weights:
            self._add_given(spec, Level.RUNTIME if key in changing else Level.CONSTANT)
        given = list(self._nodes)
        for fields in document["nodes"]:
            self._add_step(fields)
        results = [self._result(*fields) for fields in document["results"]]
        self._graph.output(results)
        written = [entry(given, at, "input or weight").meta["position"] for at in document["written"]]
        require(len(written) <= len(results), "a written tensor has no new value")
        outputs, structure = self._returns(given, results)
        is_random = any(node.meta.get("has_effect") for node in self._nodes)
        traced = Trace(self._graph, self._guard(inputs), [], written, False, outputs, structure, is_random, [])
        slot = {"input": lambda position: Slot(entry(given[: len(inputs)], position, "input").meta["position"])}
        saved = SavedTrace(
            traced,
            typed(values.decode(document["args"], slot), list, "the arguments"),
            typed(values.decode(document["kwargs"], slot), dict, "the keywords"),
            document["autocast"] and typed(values.decode(document["autocast"], {}), torch.dtype, "autocast"),
            typed(values.decode(document["default_dtype"], {}), torch.dtype, "the default dtype"),
            inputs,
            weights,
            document["example"] and [[typed(n, int, "a size") for n in shape] for shape in document["example"]],
        )
        self._check_example(saved)
        return saved

    def _sizes(self, listed: object) -> tuple[Size, ...]:
        found = tuple(values.decode(listed, self._size))
        within(len(found), limits.AXES, "a tensor's number of axes")
        valid = (isinstance(size, sympy.Expr) or (type(size) is int and 0 <= size < 1 << 63) for size in found)
        require(all(valid), "a size is not a whole number of zero or more")
        return found

    def _spec(self, dtype: Any, shape: Any, strides: Any) -> Spec:
        spec = Spec(self._sizes(shape), values.DTYPES[dtype], self._sizes(strides))
        require(len(shape) == len(strides), "a tensor has another number of strides than of axes")
        if _is_fixed(spec):
            _check_bytes(spec, SizeValues({}))
        return spec

    def _fixed_type(self, index: object) -> Spec:
        spec = entry(self._types, index, "type")
        require(_is_fixed(spec), "a weight has a symbolic size")
        return spec

    def _type(self, index: object) -> Spec | None:
        return None if index is None else entry(self._types, index, "type")

    def _add_given(self, spec: Spec, level: Level) -> None:
        node = self._graph.placeholder(f"tensor{len(self._nodes)}")
        node.meta.update(spec=spec, position=len(self._nodes), level=level, module="", operators=())
        self._nodes.append(node)

    def _add_step(self, fields: Any) -> None:
        args = values.decode(typed(fields["args"], list, "a node's arguments"), self._in_nodes)
        kwargs = {key: values.decode(value, self._in_nodes) for key, value in fields.get("kwargs", {}).items()}
        target = operators.target_of(typed(fields["op"], str, "an operator"), args, kwargs)
        spec = list(map(self._type, fields["type"])) if type(fields["type"]) is list else self._type(fields["type"])
        if fields["op"] == "item":
            require(entry(args[0].meta["spec"], args[1], "item") == spec, "an item has another type than in its list")
        origin = {
            "module": name(fields["module"], "a module's name"),
            "operators": tuple(name(each, "an operator's name") for each in fields["source"]),
        }
        node = add_node(self._graph, target, args, spec, origin, kwargs)
        node.meta["has_effect"] = typed(fields.get("effect", False), bool, "a node's effect")
        if target in STORED:
            check_stored_weight(node)
        self._nodes.append(node)

    def _result(self, index: object, strides: object) -> tuple[Node, Any]:
        node = entry(self._nodes, index, "value")
        layout = None if strides is None else self._sizes(strides)
        require(layout is None or len(layout) == len(node.meta["spec"].shape), "a result has the wrong strides")
        return node, layout

    def _guard(self, inputs: list[Spec]) -> ShapeGuard:
        places = {str(symbol): tuple(place) for symbol, place in zip(self._symbols, self._document["symbols"])}
        for position, axis in places.values():
            entry(list(entry(inputs, position, "input").shape), axis, "axis")
        # `sizes_for` holds the fixed sizes to the inputs' types.
        return ShapeGuard(places, {}, tuple(values.decode(self._document["guards"], self._size)))

    def _returns(self, given: list[Node], results: list[Any]) -> tuple[list[Any], pytree.TreeSpec]:
        def output(content: Any, is_result: bool) -> Output:
            position, view = content
            entry(results if is_result else given, position, "result")
            geometry = view and Geometry(self._sizes(view[0]), self._sizes(view[1]), *self._sizes(view[2:]))
            return Output(position, is_result, geometry, False)

        references = self._size | {
            "result": lambda content: output(content, True),
            "given": lambda content: output(content, False),
            "sizes": lambda content: Shape(self._sizes(content)),
        }
        tree = values.decode(self._document["returns"], references)
        return pytree.tree_flatten(tree, is_leaf=lambda value: isinstance(value, (Output, Shape, torch.Size)))

    def _check_example(self, saved: SavedTrace) -> None:
        if saved.example is not None:
            known = saved.sizes_for(saved.example)
            require(known is not None, "its example breaks its own conditions on sizes")
            for spec in self._types:
                _check_bytes(spec, known)  # type: ignore[arg-type]


def _is_fixed(spec: Spec) -> bool:
    return all(type(size) is int for size in (*spec.shape, *(spec.strides or ())))


def _check_bytes(spec: Spec, known: SizeValues) -> None:
    shape, strides = known.shape(spec.shape), known.shape(spec.strides or ())
    require(all(type(size) is int and size >= 0 for size in (*shape, *strides)), "a size is not a whole number")
    elements = max(math.prod(max(size, 1) for size in shape), extent(shape, strides))
    within(elements * spec.dtype.itemsize, limits.TENSOR_BYTES, "a tensor's size")

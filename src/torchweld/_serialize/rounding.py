"""Puts the rounded weights into the traces that are saved, in place of those that they were made from."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._backends.constants import Constants
from .._ir import stored
from .._ir.graph import Level, Spec, add_node, arguments, dtype_of, shape_of, with_ancestors
from .._passes import pipeline
from .._passes.roundings import Rounding, pieces_of, roundings_of
from .._passes.simplify import drop_unused
from .._plan.running import plain_torch
from .._quant.rounding import checksum_of
from .._runtime.views import dense_strides
from .._settings import Settings
from .captures import Capture

aten = torch.ops.aten
_PRODUCTS: dict[object, int] = {aten.mm.default: 1, aten.bmm.default: 1, aten.addmm.default: 2, aten.baddbmm.default: 2}
_CONVOLUTIONS: dict[object, int] = {aten.convolution.default: 1, aten._convolution.default: 1}
_WEIGHT_AT: dict[object, int] = {**_PRODUCTS, **_CONVOLUTIONS, aten._grouped_mm.default: 1, aten.embedding.default: 0}


class _Weight(NamedTuple):
    """One captured node's weight, as the arguments of an operator from `_ir/stored.py`."""

    reader: Node
    operator: Callable[..., object]
    args: tuple[object, ...]
    shape: tuple[int, ...]
    sources: tuple[Tensor, ...]  # that it is made from

    def source_ids(self) -> frozenset[int]:
        return frozenset(map(id, self.sources))


class Distinct:
    """One tensor for all that are equal, as the same layer's are in two traces."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        key = tensor.dtype, tensor.shape, checksum_of(tensor)
        if key not in self._known:
            self._known[key] = tensor.reshape(-1).view(tensor.shape)
        return self._known[key]


def with_rounded_weights(captures: Sequence[Capture], settings: Settings, distinct: Distinct) -> list[Capture]:
    if not settings.lowers_precision:
        return list(captures)
    with plain_torch():
        stamp = object()
        constants = [Constants(_weights_of(capture, stamp)) for capture in captures]  # which share their work
        found = [list(_layers_of(*each, settings, distinct)) for each in zip(captures, constants)]
    too_large = _too_large([weight for layers in found for layer in layers for weight in layer])
    smaller = [[each for each in layers if too_large.isdisjoint(map(_Weight.source_ids, each))] for layers in found]
    return [_rewritten(capture, list(itertools.chain(*layers))) for capture, layers in zip(captures, smaller)]


def _tensors_of(capture: Capture) -> dict[int, Tensor]:
    return dict(enumerate((*capture.state, *capture.trace.found), len(capture.inputs)))


def _weights_of(capture: Capture, stamp: Hashable) -> dict[int, tuple[Tensor, Hashable]]:
    return {position: (tensor, stamp) for position, tensor in _tensors_of(capture).items()}


def _layers_of(
    capture: Capture, constants: Constants, settings: Settings, distinct: Distinct
) -> Iterator[list[_Weight]]:
    """Layers that were merged are stored together or not at all."""
    tensors = _tensors_of(capture)
    for rounding in roundings_of(pipeline.fuse(capture.trace.graph, settings)):
        pieces = pieces_of(rounding.weight)
        if len(pieces) != len(rounding.captured) or any(each.target not in _WEIGHT_AT for each in rounding.captured):
            continue
        weights, start = [], 0
        for reader, piece in zip(rounding.captured, pieces):
            rows, start = slice(start, start + shape_of(piece)[0]), start + shape_of(piece)[0]
            operand = arguments(reader)[_WEIGHT_AT[reader.target]]
            args = _arguments_for(rounding, piece, rows, dtype_of(operand), constants)
            args = tuple(distinct(each) if isinstance(each, Tensor) else each for each in args)
            given = [node.meta["position"] for node in with_ancestors(operand) if node.op == "placeholder"]
            weights.append(
                _Weight(reader, rounding.operator, args, shape_of(piece), tuple(map(tensors.__getitem__, given)))
            )
        yield weights


def _arguments_for(
    rounding: Rounding, piece: Node, rows: slice, dtype: torch.dtype, constants: Constants
) -> tuple[object, ...]:
    if isinstance(rounding.values, Node):
        values = constants.value(rounding.values)
    else:
        values = constants.value(rounding.weight, rounding.operator, rounding.values)
    factors = None
    if scales := piece.meta.get("row_scales"):
        factors = constants.value(scales).float().reciprocal().nan_to_num(0, 0, 0)
    details: list[Any] = [constants.value(each) if isinstance(each, Node) else each for each in rounding.details]
    if rounding.operator is stored.scaled_weight:
        units, steps, offsets, *rest = details
        details = [units[rows], steps, None if offsets is None else offsets[rows], *rest]
    return values[rows], factors, dtype, *details


def _too_large(weights: Sequence[_Weight]) -> set[frozenset[int]]:
    """A weight that many layers share, each with scales of its own, is smaller as it is."""
    values: dict[frozenset[int], dict[int, int]] = defaultdict(dict)
    for weight in weights:
        assert isinstance(weight.args[0], Tensor)
        values[weight.source_ids()][id(weight.args[0])] = weight.args[0].nbytes
    return {
        weight.source_ids()
        for weight in weights
        if sum(values[weight.source_ids()].values()) >= sum(each.nbytes for each in weight.sources)
    }


def _rewritten(capture: Capture, weights: Sequence[_Weight]) -> Capture:
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(capture.trace.graph, copies))
    found, placeholders = list(capture.trace.found), dict[int, Node]()

    def given(tensor: Tensor) -> Node:
        if id(tensor) not in placeholders:
            with graph.inserting_before(next(iter(graph.nodes))):
                placeholders[id(tensor)] = node = graph.placeholder(f"rounded{len(found)}")
            position = len(capture.inputs) + len(capture.state) + len(found)
            node.meta.update(spec=_dense(tensor.shape, tensor.dtype), position=position, level=Level.CONSTANT)
            found.append(tensor)
        return placeholders[id(tensor)]

    for weight in weights:
        reader, at = copies[weight.reader], _WEIGHT_AT[weight.reader.target]
        args = [given(each) if isinstance(each, Tensor) else each for each in weight.args]
        with graph.inserting_before(reader):
            spec = _dense(weight.shape, dtype_of(arguments(reader)[at]))
            reader.update_arg(at, _as_operand(add_node(graph, weight.operator, args, spec, reader.meta), reader))
    drop_unused(graph)
    return replace(capture, trace=replace(capture.trace, graph=graph, found=found))


def _dense(shape: Sequence[int], dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), dtype, tuple(dense_strides(shape)))


def _as_operand(weight: Node, reader: Node) -> Node:
    """From (out channel, in channel, *taps) to the axes that the ATen operator takes."""
    (outputs, inputs, *taps), dtype = shape_of(weight), dtype_of(weight)
    wanted = shape_of(arguments(reader)[_WEIGHT_AT[reader.target]])

    def add(target: object, spec: Spec, *args: object) -> Node:
        return add_node(reader.graph, target, args, spec, reader.meta)

    if reader.target in _PRODUCTS:
        matrix = add(aten.t.default, Spec((inputs, outputs), dtype, (1, inputs)), weight)
        return (
            matrix
            if len(wanted) == 2
            else add(aten.expand.default, Spec(wanted, dtype, (0, 1, inputs)), matrix, list(wanted))
        )
    if reader.target is aten._grouped_mm.default:
        by_expert = wanted[0], wanted[2], inputs
        weight = add(aten.view.default, _dense(by_expert, dtype), weight, list(by_expert))
        return add(aten.transpose.int, Spec(wanted, dtype, (wanted[2] * inputs, 1, inputs)), weight, 1, 2)
    if reader.target not in _CONVOLUTIONS or not reader.args[6]:
        return weight
    groups = arguments(reader)[8]
    by_group, swapped = (groups, outputs // groups, inputs, *taps), (groups, inputs, outputs // groups, *taps)
    first, second, third, *rest = dense_strides(by_group)
    weight = add(aten.view.default, _dense(by_group, dtype), weight, list(by_group))
    weight = add(aten.transpose.int, Spec(swapped, dtype, (first, third, second, *rest)), weight, 1, 2)
    weight = add(aten.clone.default, _dense(swapped, dtype), weight)
    return add(aten.view.default, _dense(wanted, dtype), weight, list(wanted))

"""A configure file's entries, as the precision choices of a compiled module."""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.fx import Graph, Node

from ..._ir import compute, movement
from ..._ir.arguments import ContractionArgs, PoolArgs, ViewArgs
from ..._ir.graph import Level, add_node, level_of, results_of
from ..._passes.choices import has_constant_weights
from ..._settings import Settings
from .._amp.configure import CalibrationEntry, Cursor
from .._amp.int8 import choose_int8, input_range
from .kinds import entry_name


class _Operators(NamedTuple):
    names: list[str]  # in order of execution
    last: int | None  # the one that gives the only result


class EntryChooser:
    """Numbers each graph's operators from the place in the file where the module's call begins."""

    def __init__(self, cursor: Cursor, start: int) -> None:
        self._configuration, self._entries, self._calibrates = cursor.configuration, cursor.entries, cursor.calibrates
        self._start = start
        self._operators: WeakKeyDictionary[Graph, _Operators] = WeakKeyDictionary()

    def __call__(self, graph: Graph, settings: Settings) -> None:
        results = [_before_views(node) for node, _ in results_of(graph)]
        steps = [node for node in graph.nodes if node.op == "call_function" and level_of(node) is Level.RUNTIME]
        named = {node: name for node in steps if (name := entry_name(node))}
        last = next((at for at, node in enumerate(named) if results == [node]), None)
        self._operators[graph] = _Operators(list(named.values()), last)
        for place, (node, name) in enumerate(named.items(), self._start):
            if self._calibrates:
                self._watch(graph, node, place, name)
            elif place < len(self._entries) and self._entries[place].name == name and self._entries[place].quantized:
                _choose(node, self._entries[place])

    def step_past(self, graph: Graph | None, cursor: Cursor) -> CalibrationEntry | None:
        """Only the graph that ran must suit the file. Gives the entry of its result, if that is int8."""
        names, last = self._operators.get(graph, _Operators([], None)) if graph else ([], None)
        if self._calibrates:
            cursor.position += len(names)
            return None
        entries = [cursor.next_entry(name) for name in names]
        if self._start + len(names) > len(self._entries) > 0:
            missing = names[len(self._entries) - self._start]
            raise self._configuration.mismatch(f"it has no entry {len(self._entries)}, for a {missing}")
        return entries[last] if last is not None and entries[last].quantized else None

    def _watch(self, graph: Graph, node: Node, place: int, name: str) -> None:
        source = next(each for each in node.all_input_nodes if level_of(each) is Level.RUNTIME)
        with graph.inserting_after(node):
            observer = add_node(graph, self._observe, (place, name, source, node), None, node.meta)
        observer.meta.update(has_effect=True, reason="calibration")

    def _observe(self, place: int, name: str, source: Tensor, result: Tensor) -> None:
        self._configuration.observe(place, name, source, result)


def _before_views(node: Node) -> Node:
    while node.target in (movement.reshape, movement.permute):
        node = ViewArgs(node).x
    return node


def _is_never_negative(node: Node) -> bool:
    node = _before_views(node)
    if node.target is compute.pool:
        return _is_never_negative(PoolArgs(node).x)
    return node.op == "call_function" and tuple(node.meta["operators"][-1:]) == ("relu",)


def _choose(node: Node, entry: CalibrationEntry) -> None:
    if node.target in (compute.conv, compute.linear) and has_constant_weights(node):
        choose_int8(node, input_range(entry, _is_never_negative(ContractionArgs(node).x)))

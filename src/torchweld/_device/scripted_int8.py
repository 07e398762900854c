"""A configure file's entries, as the precision choices of a compiled module."""

from __future__ import annotations

from collections import Counter

from torch import Tensor
from torch.fx import Graph, Node

from .._fused import compute
from .._fused.graph import Level, add_node, arguments, level_of, shape_of
from .._passes.choices import Choice, groups_of, has_constant_weights
from .._quant.recipe import Layer
from .._settings import Settings
from .configure import FULL_SCALE, Cursor, Entry
from .kinds import entry_name


class EntryChooser:
    """Numbers a module's operators as they are first compiled, from the place in the file where its call begins."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor, self.start = cursor, cursor.position
        self.places: dict[tuple[str, str, int], int] = {}
        self.result_entry: Entry | None = None  # of the operator that gives the result

    def __call__(self, graph: Graph, settings: Settings) -> None:
        counts, results = Counter[tuple[str, str]](), [node for node, _ in arguments(graph.output_node())[0]]
        self.result_entry = None
        for node in [node for node in graph.nodes if node.op == "call_function" and level_of(node) is Level.RUNTIME]:
            if name := entry_name(node):
                counts[key := (f"{settings.module_path}.{node.meta['module']}", name)] += 1
                place = self.start + self.places.setdefault((*key, counts[key]), len(self.places))
                if self.cursor.calibrates:
                    self._watch(graph, node, place, name)
                elif (entry := self.cursor.entry_at(place, name)).quantized:
                    _choose(node, entry)
                    self.result_entry = entry if results == [node] else self.result_entry

    def _watch(self, graph: Graph, node: Node, place: int, name: str) -> None:
        source = arguments(node)[1][0] if node.target is compute.rows else arguments(node)[0]
        with graph.inserting_after(node):
            observer = add_node(graph, self._observe, (place, name, source, node), None, node.meta)
        observer.meta.update(has_effect=True, reason="calibration")

    def _observe(self, place: int, name: str, source: Tensor, result: Tensor) -> None:
        self.cursor.configuration.observe(place, name, source, result)


def _choose(node: Node, entry: Entry) -> None:
    if node.target in (compute.conv, compute.linear) and has_constant_weights(node):
        shape, reach = shape_of(arguments(node)[1]), FULL_SCALE / entry.inputs_scale[0]
        low, high, mean = ((value,) * (shape[1] * groups_of(node)) for value in (-reach, reach, 0.0))
        node.meta["choice"] = Choice("int8", "static", Layer("int8", "static", shape, low, high, mean))

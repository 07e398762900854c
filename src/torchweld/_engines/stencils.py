"""The steps of nodes that were planned before, to be used again on other buffers.

From one token to the next most nodes keep their sizes, and those that do not are alike in every layer.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import sympy
from torch.fx import Graph, Node

from .._fused.graph import Level, level_of
from .._runtime.launch import FAULT, Flat, Launch, flattened
from .._runtime.views import Buffer, View
from .planner import Planner

_ORIGIN = ("module", "operators")
_KEPT_PLANS = 4  # so many graphs' worth of stencils, twice over


class Likeness(NamedTuple):
    """Nodes of one kind differ only in their sizes and in their inputs that are not constant."""

    kind: int
    sizes: Callable[[Sequence[Any]], Hashable]  # picks the node's own from those of the graph
    inputs: list[Node]


class Stencil(NamedTuple):
    """Buffers are named by their place in a list: the inputs', those that the steps make, and constants."""

    made: list[int]  # their sizes
    kept: list[Buffer]
    grown: list[tuple[int, int]]  # inputs that need more room, and how much
    launches: list[tuple[Launch, list[int]]]
    result: int
    geometry: tuple[Any, ...]
    precision: str

    def apply(self, planner: Planner, inputs: list[Buffer]) -> View:
        buffers = inputs
        if self.launches or self.result >= len(inputs):
            buffers = [*inputs, *map(Buffer, self.made), *self.kept]
            for place, nbytes in self.grown:
                buffers[place].nbytes += nbytes
            for (kernel, flat, tasks, scratch), places in self.launches:
                moved = Flat(flat[0], flat[1], flat[2], [buffers[place] for place in places])
                planner.steps.append(Launch(kernel, moved, tasks, scratch))
            planner.precision = self.precision
        return tuple.__new__(View, (buffers[self.result], *self.geometry))


def record(planner: Planner, first: int, inputs: list[Buffer], nbytes: list[int], result: View) -> Stencil:
    """From the steps since `first`. `nbytes` are the inputs' sizes before those."""
    launches: list[Any] = [flattened(step, planner.machine.isa) for step in planner.steps[first:]]  # type: ignore[arg-type]
    planner.steps[first:] = launches
    used = dict.fromkeys([result.buffer, *(buffer for launch in launches for buffer in launch.args.buffers)])
    made = [buffer for buffer in used if buffer.in_arena and buffer not in inputs]
    kept = [buffer for buffer in used if not buffer.in_arena and buffer not in inputs]
    assert all(buffer.constant is not None or buffer is FAULT.buffer for buffer in kept)
    place_of = [*inputs, *made, *kept].index
    grown = {place_of(buffer): buffer.nbytes - old for buffer, old in zip(inputs, nbytes) if buffer.nbytes != old}
    unbound = [(launch._replace(args=launch.args[:3]), list(map(place_of, launch.args.buffers))) for launch in launches]
    sizes = [buffer.nbytes for buffer in made]
    return Stencil(sizes, kept, list(grown.items()), unbound, place_of(result.buffer), result[1:], planner.precision)


class Stencils:
    """For one graph over one set of constants. The least recently used are dropped."""

    def __init__(self, graph: Graph) -> None:
        self._places: dict[sympy.Basic, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self.likenesses = {
            node: self._likeness(node)
            for node in graph.nodes
            if node.op == "call_function" and level_of(node) is Level.RUNTIME and node.target is not operator.getitem
        }
        self.sizes = list(self._places)
        self.placed: dict[Node, tuple[Stencil, Any]] = {}  # each node's last use of a stencil, and its placement
        self.recent: dict[Hashable, Stencil] = {}
        self.older: dict[Hashable, Stencil] = {}

    def _likeness(self, node: Node) -> Likeness:
        inputs = [source for source in node.all_input_nodes if level_of(source) is not Level.CONSTANT]
        places: list[int] = []

        def outline(tree: Any) -> Any:
            if isinstance(tree, Node):
                return (inputs.index(tree), level_of(tree)) if tree in inputs else tree
            if isinstance(tree, sympy.Basic):
                places.append(self._places.setdefault(tree, len(self._places)))
                return sympy.Basic
            if isinstance(tree, (tuple, list)):
                return type(tree), *map(outline, tree)
            if isinstance(tree, dict):
                return dict, *map(outline, tree.items())
            if isinstance(tree, (int, float, complex)):
                return type(tree), repr(tree)
            return tree if isinstance(tree, Hashable) else node

        meta = {name: value for name, value in node.meta.items() if name not in _ORIGIN}
        description = node.target, len(node.users) == 1, outline((node.args, node.kwargs, meta))
        kind = self._kinds.setdefault(description, len(self._kinds))
        return Likeness(kind, operator.itemgetter(*places) if places else len, inputs)

    def age(self) -> None:
        if len(self.recent) > _KEPT_PLANS * len(self.likenesses):
            self.older, self.recent = self.recent, {}

"""The steps of nodes that were planned before, to be used again on other buffers.

From one token to the next most nodes keep their sizes, and a model's layers differ only in their weights.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node

from .._backends.planner import Planner
from .._ir.graph import Level, Size, level_of
from .._runtime.launch import FAULT, Flat, Launch, flattened
from .._runtime.views import Buffer, View

_ORIGIN = ("module", "operators", "captured", "choice")
_THEIR_OWN_OUTLINE = frozenset({int, str, type(None), torch.dtype})  # no other outline equals one of these
_new = tuple.__new__
_KEPT_PLANS = 4  # so many graphs' worth of stencils, twice over


class Likeness(NamedTuple):
    """Nodes of one kind differ only in their sizes, their inputs and the values of their constants."""

    kind: int
    sizes: Callable[[Sequence[Size]], Hashable]  # picks the node's own from those of the graph
    inputs: list[Node]
    constants: list[Node]
    packed: dict[int, Buffer]  # the node's own constants, by the number of their role, once they were made


class Stencil(NamedTuple):
    """Buffers are named by their place in a list: the inputs', those that the steps make, and constants."""

    made: list[int]  # their sizes
    roles: list[int]  # of the constants that each node has of its own
    kept: list[Buffer]
    grown: list[tuple[int, int]]  # inputs that need more room, and how much
    launches: list[tuple[Launch, list[int]]]
    result: int
    geometry: tuple[Any, ...]
    precision: str

    def apply(self, planner: Planner, inputs: list[Buffer], packed: dict[int, Buffer]) -> View | None:
        """None if the node lacks a constant so far."""
        made, roles, kept, grown, launches, result, geometry, precision = self
        buffers = inputs
        if launches or result >= len(inputs):
            try:
                buffers = [*inputs, *map(Buffer, made), *map(packed.__getitem__, roles), *kept]
            except KeyError:
                return None
            for place, nbytes in grown:
                buffers[place].nbytes += nbytes
            for (kernel, flat, tasks, scratch), places in launches:
                moved = _new(Flat, (*flat, list(map(buffers.__getitem__, places))))
                planner.steps.append(_new(Launch, (kernel, moved, tasks, scratch)))
            planner.precision = precision
        return _new(View, (buffers[result], *geometry))


class Stencils:
    """For one graph over one set of constants. The least recently used are dropped."""

    def __init__(self, graph: Graph) -> None:
        self._places: dict[sympy.Basic, int] = {}
        self._kinds: dict[Hashable, int] = {}
        self._roles: dict[Hashable, int] = {}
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
        constants = [source for source in node.all_input_nodes if source not in inputs]
        places: list[int] = []

        def outline(tree: object) -> Any:
            if type(tree) in _THEIR_OWN_OUTLINE:
                return tree
            if isinstance(tree, Node):
                if tree in constants:
                    return constants.index(tree), outline(tree.meta["spec"])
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
        return Likeness(kind, operator.itemgetter(*places) if places else len, inputs, constants, {})

    def record(
        self, planner: Planner, like: Likeness, first: int, inputs: list[Buffer], nbytes: list[int], result: View
    ) -> Stencil | None:
        """From the steps since `first`. `nbytes` are the inputs' sizes before those."""
        if len(planner.steps) == first and result.buffer in inputs:  # a mere view
            return Stencil([], [], [], [], [], inputs.index(result.buffer), result[1:], planner.precision)
        launches: list[Any] = [flattened(step, planner.machine.isa) for step in planner.steps[first:]]  # type: ignore[arg-type]
        planner.steps[first:] = launches
        used = dict.fromkeys([result.buffer, *(buffer for launch in launches for buffer in launch.args.buffers)])
        made = [buffer for buffer in used if buffer.in_arena and buffer not in inputs]
        fixed = [buffer for buffer in used if not buffer.in_arena and buffer not in inputs]
        assert all(buffer.constant is not None or buffer is FAULT.buffer for buffer in fixed)
        own = {buffer: planner.origins[buffer] for buffer in fixed if buffer in planner.origins}
        if any(source not in like.constants for source, _, _ in own.values()):
            return None  # two nodes share a constant, so it is not known whose role it has here
        named = [(like.constants.index(source), form, view[1:]) for source, form, view in own.values()]
        roles = [self._roles.setdefault(role, len(self._roles)) for role in named]
        like.packed.update(zip(roles, own))
        kept = [buffer for buffer in fixed if buffer not in own]
        place_of = [*inputs, *made, *own, *kept].index
        grown = {place_of(buffer): buffer.nbytes - old for buffer, old in zip(inputs, nbytes) if buffer.nbytes != old}
        unbound = [(each._replace(args=each.args[:-1]), list(map(place_of, each.args.buffers))) for each in launches]
        sizes, ending = [buffer.nbytes for buffer in made], (place_of(result.buffer), result[1:], planner.precision)
        return Stencil(sizes, roles, kept, list(grown.items()), unbound, *ending)

    def apart(self) -> Stencils:
        """With no stencil so far. Symbolic sizes mean something in one plan only."""
        other = copy.copy(self)
        other.placed, other.recent, other.older = {}, {}, {}
        return other

    def age(self) -> None:
        if len(self.recent) > _KEPT_PLANS * len(self.likenesses):
            self.older, self.recent = self.recent, {}

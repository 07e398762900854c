"""What `save` and `load` know of rounded weights: each pass notes those that it makes, and takes those of a file."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from .._ir import movement
from .._ir.arguments import MapReduceArgs, StoredArgs, ViewArgs
from .._ir.graph import arguments, dtype_of, shape_of
from .lowering.builder import Builder

Values = Node | Callable[[Tensor], Tensor]  # or, where the graph has no use for them, a function of the weight


class Rounding(NamedTuple):
    """How to store the weight of one layer or table. Merged layers have a captured node each, in order."""

    captured: tuple[Node, ...]
    weight: Node
    operator: Callable[..., object]  # from `_ir/stored.py`
    values: Values
    details: tuple[object, ...]  # the operator's own arguments


def note_rounding(user: Node, weight: Node, operator: Callable[..., object], values: Values, *details: object) -> None:
    roundings_of(user.graph).append(Rounding(user.meta["captured"], weight, operator, values, details))


def roundings_of(graph: Graph) -> list[Rounding]:
    return graph.output_node().meta.setdefault("roundings", [])


def pieces_of(weight: Node) -> list[Node]:
    """The weights of the layers that were merged."""
    return list(arguments(weight)[0]) if weight.meta.get("is_merged") else [weight]


def stored_pieces(weight: Node, operator: Callable[..., object]) -> list[StoredArgs]:
    """Empty unless a file holds the whole weight in this form."""
    found = []
    for piece in pieces_of(weight):
        is_folded = "row_scales" in piece.meta
        source = MapReduceArgs(piece).operands[0] if is_folded else piece
        while source.target in movement.VIEWS:
            source = ViewArgs(source).x
        if source.target is not operator or shape_of(source) != shape_of(piece):
            return []
        if is_folded != (StoredArgs(source).factors is not None):
            return []
        found.append(StoredArgs(source))
    return found


def joined(b: Builder, parts: list[Node]) -> Node:
    """Along the output channels."""
    shape = (sum(shape_of(part)[0] for part in parts), *shape_of(parts[0])[1:])
    return b.add(movement.concat, parts, 0, shape=shape, dtype=dtype_of(parts[0]))

"""What every graph's nodes carry: a tensor's description, when its value is known, and where it came from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from . import movement

# An int, or a sympy expression over the input sizes. Sizes also stand in nodes' arguments.
Size: TypeAlias = Any
Input: TypeAlias = torch.Tensor | int  # what a graph takes from a call
Sizes: TypeAlias = tuple[Size, ...]


class Spec(NamedTuple):
    shape: Sizes
    dtype: torch.dtype
    strides: Sizes | None = None  # eager's, on captured nodes


class Level(enum.IntEnum):
    """When a value is known."""

    CONSTANT = 0  # from the weights alone
    SIZED = 1  # once the input shapes are known too
    RUNTIME = 2


def spec_of(node: Node) -> Spec:
    return node.meta["spec"]


def shape_of(node: Node) -> Sizes:
    return node.meta["spec"].shape


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["spec"].dtype


def level_of(node: Node) -> Level:
    return node.meta["level"]


def is_constant(node: Node | None) -> bool:
    return node is None or level_of(node) is Level.CONSTANT


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def nodes_of(graph: Graph, *targets: Callable[..., object]) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def results_of(graph: Graph) -> Sequence[tuple[Node, Sizes]]:
    """Each node that is returned, with the strides that eager gives it."""
    return arguments(graph.output_node())[0]


def arguments(node: Node) -> Any:
    """A node's positional arguments, free of fx's wide union type."""
    return node.args


def number_of(node: Node) -> float | None:
    """If the node is one number that the model's code spells out."""
    is_number = node.target in (movement.filled, torch.ops.aten.scalar_tensor.default)
    value = arguments(node)[0] if is_number else None
    return float(value) if isinstance(value, (int, float)) else None


def plain(size: Size) -> Size:
    return int(size) if isinstance(size, sympy.Integer) else size


def leaves(*trees: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(trees, found.append)
    return found


def with_ancestors(node: Node, is_known: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The node and all that it is computed from, inputs first. It does not recurse, since chains can be long."""
    ordered: dict[Node, None] = {}
    pending = [node]
    while pending:
        missing = [each for each in pending[-1].all_input_nodes if each not in ordered and not is_known(each)]
        if missing:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def frozen(tree: object, node_key: Callable[[Node], Hashable] = lambda node: node) -> Hashable:
    """Arguments as a key, in which 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(tree, Node):
        return node_key(tree)
    if isinstance(tree, (tuple, list)):
        return tuple(frozen(item, node_key) for item in tree)
    if isinstance(tree, dict):
        return tuple((name, frozen(item, node_key)) for name, item in tree.items())
    return repr(tree) if isinstance(tree, (int, float, complex)) else tree


def add_node(
    graph: Graph,
    target: Any,
    args: Sequence[Any],
    spec: Spec | Sequence[Spec | None] | None,
    origin: Mapping[str, Any],
    kwargs: Mapping[str, Any] | None = None,
) -> Node:
    """`origin` is the meta of the node that this one stands for: what it says of the trace carries over."""
    node = graph.create_node("call_function", target)
    node.args = tuple(args)  # given to `create_node`, they would go through a slow search for symbolic ints
    if kwargs:
        node.kwargs = dict(kwargs)
    level = max(map(level_of, node.all_input_nodes), default=Level.CONSTANT)
    if level is Level.CONSTANT and any(isinstance(leaf, sympy.Basic) for leaf in leaves(node.args, node.kwargs)):
        level = Level.SIZED
    node.meta.update(spec=spec, level=level, module=origin.get("module", ""), operators=origin.get("operators", ()))
    node.meta["captured"] = origin.get("captured", ())
    return node


def joined_operators(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.meta["operators"]))


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)


def is_kept(node: Node) -> bool:
    """Whether the node must run although nothing reads it: a check, a draw of random numbers, an unknown operator."""
    return node.op != "call_function" or node.meta.get("has_effect", False)


def erase_unused(node: Node) -> None:
    """Erases a node that nothing reads, and then whatever only it read."""
    pending = [node]
    while pending:
        node = pending.pop()
        if not node.users and not is_kept(node) and not node.meta.get("erased"):
            pending += node.all_input_nodes
            node.meta["erased"] = True
            node.graph.erase_node(node)

"""Makes a write to a part of a tensor cost that part alone.

In a captured graph each write gives a new value of its whole tensor. Here it takes over the memory of the old value,
if that is the graph's own or is a tensor that the call writes to anyway. Views of the old value that are read later
are copied first.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from .._capture.operators import is_known
from .._ir import compute, movement, writes
from .._ir.graph import Level, add_node, leaves, level_of, nodes_of, results_of, shape_of, spec_of
from .._ir.writes import OverwriteArgs, WriteArgs
from .._torch import OpOverload

_WRITES = (movement.overwrite, writes.indexed_write)
_FUSIBLE = (compute.map_reduce, *compute.CONTRACTIONS)
# No other node shares the memory of what these give.
_FRESH = (*_WRITES, *_FUSIBLE, compute.attention, compute.pool, movement.concat, movement.pad, writes.snapshot)


def _is_write(node: Node) -> bool:
    return node.target in _WRITES and level_of(node) is Level.RUNTIME


def _is_fresh(node: Node) -> bool:
    return node.target in _FRESH and level_of(node) is Level.RUNTIME


def _places(graph: Graph) -> dict[Node, int]:
    return {node: place for place, node in enumerate(graph.nodes)}


def hold_reads_back(graph: Graph, written: Sequence[int]) -> None:
    """Fusion moves a formula down to its reader. Past a write, that would take a copy of all that the formula reads."""
    places = _places(graph)
    overwritten_at: dict[Node, int] = {}  # of a value's memory
    due_at: dict[Node, int] = {}  # of a formula's operands, and those of the formulas that it may take in
    for node in places:
        sources = node.all_input_nodes
        writers = [places[user] for user in node.users if _is_write(user) and WriteArgs(user).x is node]
        if node.target in movement.VIEWS and sources[0] in overwritten_at:
            overwritten_at[node] = overwritten_at[sources[0]]
        elif writers and (_is_fresh(node) or node.meta.get("position") in written):
            overwritten_at[node] = min(writers)
        limits = [table[source] for table in (overwritten_at, due_at) for source in sources if source in table]
        limits = [limit for limit in limits if limit > places[node]]
        if node.target not in _FUSIBLE or not limits:
            continue
        due_at[node] = min(limits)
        for user in [user for user in node.users if user.target is compute.map_reduce and places[user] > min(limits)]:
            with graph.inserting_before(user):  # a view costs nothing, and no formula is fused through it
                view = add_node(graph, movement.reshape, (node, shape_of(node)), spec_of(node), node.meta)
            user.replace_input_with(node, view)


def copy_returned_aliases(graph: Graph) -> None:
    """Lowering drops clones. So a view that torch takes, as of another dtype, may lie in an input or another result."""
    output = graph.output_node()
    for result in output.all_input_nodes:
        path = _path_to_memory(result)
        is_shared = path[-1].op == "placeholder" or any(len(node.users) > 1 for node in path[1:])
        if is_shared and any(isinstance(node.target, OpOverload) for node in path[:-1]):
            with graph.inserting_before(output):
                output.replace_input_with(result, _snapshot(graph, result, result))


def _path_to_memory(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on."""
    path = [node]
    while node.target in movement.VIEWS or getattr(node.target, "is_view", False):
        path.append(node := node.all_input_nodes[0])
    return path


def _snapshot(graph: Graph, value: Node, origin: Node) -> Node:
    return add_node(graph, writes.snapshot, (value,), spec_of(value), {**origin.meta, "operators": ("copy",)})


def write_in_place(graph: Graph, written: Sequence[int]) -> None:
    """`written` has the positions of the placeholders whose new values are the graph's first results."""
    results = [node for node, _ in results_of(graph)]
    chains = [chain for position, result in zip(written, results) if (chain := _chain_to(result, position))]
    lent = {write for chain in chains for write in chain}
    places = _places(graph)
    for write in filter(_is_write, nodes_of(graph, *_WRITES)):
        base = WriteArgs(write).x
        is_spent = not any(places[user] > places[write] for user in base.users)
        if write in lent or (_is_fresh(base) and base not in lent and is_spent and not _escapes(base)):
            _copy_what_is_read_later(graph, write, places)
            WriteArgs(write).in_place = True
    for chain in chains:
        _borrow(graph, chain)


def _borrow(graph: Graph, chain: Sequence[Node]) -> None:
    first = WriteArgs(chain[0])
    regions = [OverwriteArgs(write).region for write in chain if write.target is movement.overwrite]
    with graph.inserting_after(first.x):  # where it does not cut a run of kernels in two
        first.x = add_node(graph, writes.borrow, (first.x, first.layout, regions), spec_of(chain[0]), chain[0].meta)


def _chain_to(result: Node, position: int) -> list[Node]:
    """The writes that lead from the placeholder at `position` to `result`, if nothing else does."""
    chain, value = [], result
    while _is_write(value):
        chain.append(value)
        value = WriteArgs(value).x
    is_one_layout = len({tuple(WriteArgs(write).layout) for write in chain}) == 1
    if value.meta.get("position") != position or not is_one_layout or any(map(_escapes, (value, *chain))):
        return []
    return chain[::-1]


def _views_of(value: Node) -> list[Node]:
    """The value, and every node that may be a view of its memory."""
    views = [value]
    for view in views:
        views += [user for user in view.users if user.target in movement.VIEWS]
    return views


def _escapes(value: Node) -> bool:
    """Whether an operator that runs in torch may make a view of it, which is not followed here."""
    targets = (user.target for view in _views_of(value) for user in view.users)
    return any(isinstance(target, OpOverload) and _may_alias(target) for target in targets)


def _may_alias(op: OpOverload) -> bool:
    return op.is_view or not is_known(op) or op.overloadpacket is torch.ops.aten.unsafe_split_with_sizes


def _copy_what_is_read_later(graph: Graph, write: Node, places: dict[Node, int]) -> None:
    """The write's own operands count too, since they may overlap the region."""
    base, now = WriteArgs(write).x, places[write]
    for view in _views_of(base):
        readers = [user for user in view.users if places[user] > now or (user is write and _reads(write, view))]
        if places[view] > now or not readers:
            continue
        with graph.inserting_before(write):
            copy = _snapshot(graph, view, write)
        places[copy] = now
        for reader in readers:
            reader.replace_input_with(view, copy)
        WriteArgs(write).x = base


def _reads(write: Node, value: Node) -> bool:
    return any(leaf is value for leaf in leaves(write.args[1:]))

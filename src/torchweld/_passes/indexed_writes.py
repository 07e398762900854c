"""Gives `index_put` and its like the form of a write to a region, so that they can be made in place."""

from __future__ import annotations

from torch.fx import Graph, Node

from .._ir import movement
from .._ir.graph import Level, Spec, add_node, arguments, dtype_of, level_of, replace, shape_of, spec_of
from .._ir.writes import INDEXED_WRITES, OverwriteArgs, Region, indexed_write


def find_indexed_writes(graph: Graph) -> None:
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in INDEXED_WRITES and level_of(node) is Level.RUNTIME:
            with graph.inserting_before(node):
                _rewrite(graph, node)


def _rewrite(graph: Graph, node: Node) -> None:
    """A write to a view takes in the `overwrite` that stores its result."""
    x, *args = arguments(node)
    stores = (OverwriteArgs(user) for user in node.users if user.target is movement.overwrite)
    store = next((each for each in stores if each.value is node and _is_stored_region(x, each)), None)
    layout = spec_of(node).strides or ()
    region = Region(shape_of(node), layout, 0)
    if store:
        x, layout, region = store.x, store.layout, store.region
    spec = Spec(shape_of(x), dtype_of(x), layout)
    write = add_node(graph, indexed_write, (x, layout, region, node.target, args, node.kwargs), spec, node.meta)
    write.meta.update(reason=node.meta["reason"], input_strides=[layout, *node.meta["input_strides"][1:]])
    if store:
        replace(node, add_node(graph, movement.restride, (write, layout, *region), spec_of(node), node.meta))
    replace(store.node if store else node, write)


def _is_stored_region(view: Node, store: OverwriteArgs) -> bool:
    if view is store.x:
        return store.region.is_same(Region(shape_of(view), store.layout, 0))
    if view.target is not movement.restride:
        return False
    x, layout, *region = arguments(view)
    return x is store.x and layout == store.layout and store.region.is_same(Region(*region))

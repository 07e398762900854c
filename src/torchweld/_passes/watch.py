"""Chooses the inputs of static int8 layers in which each call counts the clipped values."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from .._ir import compute
from .._ir.arguments import ContractionArgs
from .._ir.graph import dtype_of
from .._settings import Settings
from .choices import choice_of

_MOST_WATCHED = 8  # each costs a step


class Watch(NamedTuple):
    path: str  # of a layer that reads the bytes
    is_signed: bool
    is_entry: bool  # no static layer comes before it


def _has_ceiling(layer: Node) -> bool:
    """A full byte is then no sign of clipping."""
    seen = choice_of(layer).seen
    return seen is not None and seen.has_ceiling


def mark_watched(graph: Graph, settings: Settings) -> None:
    if settings.recipe is None or settings.accuracy is None:
        return
    watches: dict[Node, Watch] = {}
    behind: set[Node] = set()  # a static layer
    for node in graph.nodes:
        if not behind.isdisjoint(node.all_input_nodes):
            behind.add(node)
        if node.target in compute.CONTRACTIONS and choice_of(node).scaling == "static":
            args = ContractionArgs(node)
            is_entry = args.x not in behind
            if dtype_of(args.x) == torch.uint8 and (is_entry or not _has_ceiling(node)):
                path = ".".join(filter(None, (settings.module_path, node.meta["module"])))
                watches.setdefault(args.x, Watch(path, bool(args.zero_point), is_entry))
            behind.add(node)
    entries = [x for x, watch in watches.items() if watch.is_entry]
    inner = [x for x, watch in watches.items() if not watch.is_entry]
    room = max(_MOST_WATCHED - len(entries), 1)
    chosen = entries + inner[:: -max(-(-len(inner) // room), 1)]
    graph.output_node().meta["watched"] = {x: watches[x] for x in chosen}

"""Chooses the inputs of calibrated int8 layers that each call compares with the calibration's ranges."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._ir import compute
from .._ir.arguments import ContractionArgs
from .._ir.graph import Level, add_node, dtype_of, level_of
from .._quant.scales import floored
from .._settings import Settings
from .choices import choice_of
from .int8_layers import statistics
from .lowering.builder import Builder

_MOST_WATCHED = 8  # each costs a step
_MARGIN = 1.5  # a row's own scale clips nothing, so a little more than the calibrated range does no harm


class Watch(NamedTuple):
    path: str  # of a layer that reads the input
    zero_point: int
    is_entry: bool  # no static layer comes before it


def placed_in_range(x: Tensor, scale: Tensor, shift: Tensor, fineness: Tensor) -> None:
    """Stands for the watch on a per-token layer's input, which is planned by `ClipCounter` and has no result.

    `x * scale + shift` is from 0 to 255 within the range, and `x * fineness` is 127 at its greatest magnitude.
    """


def _is_watching(settings: Settings) -> bool:
    return settings.recipe is not None and settings.accuracy is not None


def _path_of(layer: Node, settings: Settings) -> str:
    return ".".join(filter(None, (settings.module_path, layer.meta["module"])))


def watch_per_token_entries(graph: Graph, settings: Settings) -> None:
    """Such a layer is centred and balanced for the calibration's data. The first that the caller's numbers reach is
    watched. Rows that are looked up by an index cannot drift so.
    """
    if not _is_watching(settings):
        return
    unrounded: set[Node] = set()  # from the caller's numbers, by way of no calibrated layer
    behind: set[Node] = set()
    readers: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            unrounded |= {node} if level_of(node) is Level.RUNTIME and dtype_of(node).is_floating_point else set()
        elif not behind.isdisjoint(node.all_input_nodes):
            behind.add(node)
        elif not unrounded.isdisjoint(node.all_input_nodes):
            unrounded.add(node)
        choice = choice_of(node)
        if node.target in compute.CONTRACTIONS and choice.seen and choice.scaling in ("static", "per_token"):
            behind.add(node)
            if choice.scaling == "per_token" and (x := ContractionArgs(node).x) in unrounded and x not in behind:
                readers.setdefault(x, []).append(node)
    for x, layers in list(readers.items())[:_MOST_WATCHED]:
        low, high, _ = statistics(layers)
        scale, b = 255 / (_MARGIN * floored(high - low)), Builder(graph, layers[0], "watch")
        factors = scale, 127.5 - (low + high) / 2 * scale, 127 / floored(torch.maximum(-low, high))
        with graph.inserting_before(layers[0]):
            watch = add_node(graph, placed_in_range, (x, *map(b.literal, factors)), None, layers[0].meta)
        watch.meta["has_effect"] = True


def _has_ceiling(layer: Node) -> bool:
    """A full byte is then no sign of clipping."""
    seen = choice_of(layer).seen
    return seen is not None and seen.has_ceiling


def mark_watched(graph: Graph, settings: Settings) -> None:
    if not _is_watching(settings):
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
                watches.setdefault(args.x, Watch(_path_of(node, settings), args.zero_point, is_entry))
            behind.add(node)
        elif node.target is placed_in_range:
            watches[node] = Watch(_path_of(node, settings), 0, True)
    entries = [x for x, watch in watches.items() if watch.is_entry]
    inner = [x for x, watch in watches.items() if not watch.is_entry]
    room = max(_MOST_WATCHED - len(entries), 1)
    chosen = entries + inner[:: -max(-(-len(inner) // room), 1)]
    graph.output_node().meta["watched"] = {x: watches[x] for x in chosen}

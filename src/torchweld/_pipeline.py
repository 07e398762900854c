"""The stages between a captured graph and a fused one, in order."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Graph

from ._passes.fold import fold_batch_norm, fold_padding
from ._passes.fuse import fuse_elementwise, fuse_epilogues, fuse_reductions
from ._passes.lowering import lower
from ._passes.merge import merge_linears
from ._passes.results import mark_results
from ._passes.simplify import drop_unused, share_repeats
from ._settings import Settings

PASSES: list[Callable[[Graph], None]] = [
    drop_unused,
    share_repeats,
    fold_padding,
    fold_batch_norm,
    fuse_elementwise,
    fuse_epilogues,
    fuse_reductions,
    merge_linears,
    mark_results,
]


def fuse(captured: Graph, settings: Settings) -> Graph:
    graph = lower(captured)
    for rewrite in PASSES:
        rewrite(graph)
    return graph

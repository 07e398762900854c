"""The stages between a captured graph and a fused one, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torch.fx import Graph

from .._runtime.garbage import collecting_rarely
from .._settings import Settings
from .attention import find_attention
from .choices import choose_precisions
from .fold import fold_batch_norm, fold_padding
from .fuse import fuse_elementwise, fuse_epilogues, fuse_reductions, repeat_widenings
from .grouped import round_in_groups
from .heads import share_key_heads
from .in_place import copy_returned_aliases, hold_reads_back, write_in_place
from .indexed_writes import find_indexed_writes
from .lowering import lower
from .merge import merge_linears
from .noise import mark_sensitive_convolutions
from .padding.skipping import mark_backward, skip_padding
from .precision import lower_precisions
from .repeats import share_repeated_factors
from .rescale import fold_result_scales
from .results import mark_results
from .simplify import drop_unused, hoist_constants, share_repeats
from .storage import narrow_attention, narrow_shortcuts, narrow_token_inputs
from .tables import round_tables
from .watch import mark_watched, watch_per_token_entries

Pass = Callable[[Graph], None]


def passes(settings: Settings, written: Sequence[int]) -> list[Pass]:
    def if_fusing(*rewrites: Pass) -> tuple[Pass, ...]:
        return rewrites if settings.fuses else ()

    fusions = if_fusing(fuse_elementwise, fuse_epilogues, fuse_reductions)
    narrowings = narrow_attention, narrow_shortcuts, narrow_token_inputs
    return [
        drop_unused,
        *if_fusing(find_attention),
        share_repeats,
        partial(round_tables, settings=settings),
        share_key_heads,
        share_repeated_factors,
        find_indexed_writes,
        partial(hold_reads_back, written=written),
        *if_fusing(fold_padding, fold_batch_norm),
        *if_fusing(fuse_elementwise, repeat_widenings),
        *fusions,
        hoist_constants,
        partial(settings.chooser or choose_precisions, settings=settings),  # type: ignore[call-arg]
        partial(round_in_groups, settings=settings),
        hoist_constants,
        *if_fusing(merge_linears),
        *if_fusing(*(partial(each, settings=settings) for each in narrowings)),
        partial(watch_per_token_entries, settings=settings),
        partial(lower_precisions, settings=settings),
        *fusions,
        *if_fusing(fold_result_scales),
        *if_fusing(partial(skip_padding, settings=settings), mark_backward),
        mark_sensitive_convolutions,
        copy_returned_aliases,
        # In ATen, a formula may give its own operand.
        *([] if settings.engine == "aten" else [partial(write_in_place, written=written)]),
        mark_results,
        partial(mark_watched, settings=settings),
    ]


@collecting_rarely()
def fuse(captured: Graph, settings: Settings) -> Graph:
    drop_unused(captured)  # so that a rule can tell which of an operator's results are needed
    graph = lower(captured)
    for rewrite in passes(settings, captured.output_node().meta.get("written", ())):
        rewrite(graph)
    return graph

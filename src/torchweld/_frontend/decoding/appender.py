"""The twin of a variant, which appends to its cache in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph

from ..._ir.graph import Level, level_of
from ..._settings import Settings
from ..io import caches
from ..io.arguments import Arguments, CacheSlot
from ..variant import Variant
from .graph import AppendingTrace, appending_trace


class Appender(NamedTuple):
    appending: AppendingTrace
    variant: Variant
    fields: list[caches.Field]  # all of the cache's
    change: caches.Change


def count_in_aten(graph: Graph) -> int:
    return sum("reason" in node.meta and level_of(node) is Level.RUNTIME for node in graph.nodes)


def appender_for(variant: Variant, given: Arguments, state: Sequence[Tensor], settings: Settings) -> Appender | None:
    traced, change = variant.trace, variant.trace.structure.context
    forms = [leaf.form for leaf in given.template.leaves if type(leaf) is CacheSlot]
    if traced.structure.type is not caches.Outcome or len(forms) != 1 or traced.written or traced.devices:
        return None
    fields = caches.fields_of(forms[0], change.arguments[0]) or []
    for counts in (True, False) if fields and not traced.dependencies else ():
        appending = appending_trace(traced, fields, len(given.inputs), counts)
        if appending is None:
            return None
        twin = Variant(appending.trace, variant.kind, state, settings)
        if count_in_aten(twin.graph) <= count_in_aten(variant.graph) and not twin.graph.output_node().meta.get(
            "watched"
        ):
            return Appender(appending, twin, fields, change)
    return None

"""Rounds the large embedding tables of a model in lower precision, so that its file need not hold them whole.

An optimized model rounds the rows that it looks up, and so needs no copy of the table. A loaded one looks up rows that
are rounded already. Both give the same bits.
"""

from __future__ import annotations

import functools

import torch
from torch.fx import Graph, Node

from .._codegen.formats import BLOCK, INT8, LEAST_MAGNITUDE
from .._codegen.formula import Formula, apply, select
from .._ir import compute, movement, stored
from .._ir.arguments import MapReduceArgs
from .._ir.graph import dtype_of, erase_unused, is_constant, nodes_of, shape_of
from .._quant import rounding
from .._settings import Settings
from .choices import LAYERS, is_head
from .lowering.builder import Builder
from .lowering.indexing import embedding
from .roundings import note_rounding, stored_pieces

_LEAST_ROWS = 256
_F32 = torch.float32


def precision_of_tables(settings: Settings) -> str:
    """That of the finest layer, but never under 8 bits."""
    if settings.tables:
        return settings.tables
    if not settings.lowers_precision or settings.chooser:
        return "fp32"
    if settings.recipe is None:
        return "bf16" if settings.dtype == torch.bfloat16 else "int8"
    used = set(settings.recipe.precisions.values()) or {"fp32"}
    return next((each for each in ("fp32", "bf16") if each in used), "int8")


def _is_large_look_up(node: Node) -> bool:
    if [each.target for each in node.meta["captured"]] != [torch.ops.aten.embedding.default]:
        return False
    table = MapReduceArgs(node).operands[0]
    is_large = shape_of(table)[0] >= _LEAST_ROWS and shape_of(table)[-1] >= BLOCK
    return is_large and is_constant(table) and dtype_of(table).is_floating_point and not _is_seen_as_it_is(node)


def _is_seen_as_it_is(rows: Node) -> bool:
    """Whether no layer reads them, or some result has them with no layer's work mixed in. They may be exact ids."""
    clean, mixed = {rows}, set[Node]()
    for node in rows.graph.nodes:
        sources = node.all_input_nodes
        if node.op == "output":
            return is_head(rows) or not clean.isdisjoint(sources)
        if node.target in LAYERS or not mixed.isdisjoint(sources):
            mixed.add(node)
        elif not clean.isdisjoint(sources):
            clean.add(node)
    return True


def round_tables(graph: Graph, settings: Settings) -> None:
    precision = precision_of_tables(settings)
    for node in filter(_is_large_look_up, nodes_of(graph, compute.map_reduce) if precision != "fp32" else ()):
        if precision == "bf16" and dtype_of(node) != _F32:
            continue
        (table, indices), b, readers = MapReduceArgs(node).operands, Builder(graph, node), list(node.users)
        with graph.inserting_before(node.next):
            table = b.reshape(table, (shape_of(table)[0], shape_of(table)[-1]))
            indices = b.reshape(indices, shape_of(node)[:-1])
            rows = (
                _in_bf16(b, node, table, indices)
                if precision == "bf16"
                else _in_int8(b, node, table, indices, settings)
            )
        for reader in readers:
            reader.replace_input_with(node, rows)
        erase_unused(node)


def _in_bf16(b: Builder, rows: Node, table: Node, indices: Node) -> Node:
    if pieces := stored_pieces(table, stored.narrow_weight):
        return b.cast(embedding(b, pieces[0].values, indices), _F32)
    note_rounding(rows, table, stored.narrow_weight, torch.Tensor.bfloat16)
    return b.cast(b.cast(rows, torch.bfloat16), _F32)


def _in_int8(b: Builder, rows: Node, table: Node, indices: Node, settings: Settings) -> Node:
    (count, depth), leading = shape_of(table), shape_of(indices)
    blocks, table.meta["is_rounded_table"] = -(-depth // BLOCK), True
    pieces = stored_pieces(table, stored.grouped_weight)
    if pieces and pieces[0].format == INT8.name:
        codes = b.add(_codes_of, pieces[0].values, shape=(count, blocks, BLOCK), dtype=torch.int8)
        scales = b.add(_scales_of, pieces[0].values, shape=(count, blocks, 1), dtype=_F32)
        groups = b.map(Formula.__mul__, embedding(b, codes, indices), embedding(b, scales, indices))
    else:
        assert settings.isa
        whole = functools.partial(rounding.searched, format=INT8, importance=None, isa=settings.isa)
        note_rounding(rows, table, stored.grouped_weight, whole, INT8.name, depth)
        if spare := -depth % BLOCK:
            none, shape = (0,) * len(leading), (*leading, depth + spare)
            rows = b.add(movement.pad, rows, (*none, 0), (*none, spare), 0, shape=shape, dtype=dtype_of(rows))
        groups = b.map(_rounded, b.reshape(rows, (*leading, blocks, BLOCK)), axes=(len(leading) + 1,))
    return b.narrow(b.reshape(groups, (*leading, blocks * BLOCK)), len(leading), 0, depth)


def _rounded(values: Formula) -> Formula:
    """As the kernel that rounds weights does it."""
    largest = apply("amax", apply("abs", values))
    inverse = select(largest > LEAST_MAGNITUDE, 127 / largest, 0.0)
    return apply("round", values * inverse) * (largest / 127 + largest * 0.0)


def _codes_of(rows: torch.Tensor) -> torch.Tensor:
    return rows.view(torch.int8).unflatten(1, (-1, 4 * INT8.block_lanes))[..., :BLOCK]


def _scales_of(rows: torch.Tensor) -> torch.Tensor:
    return rows.view(_F32).unflatten(1, (-1, INT8.block_lanes))[..., -1:].contiguous()

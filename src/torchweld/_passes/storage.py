"""Stores in bfloat16 what passes between layers of lower precision, on a CPU that rounds to it in one instruction."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch.fx import Graph, Node

from .._codegen.dots import has_bf16_dot
from .._codegen.formula import operand
from .._ir import compute, movement
from .._ir.arguments import AttentionArgs, ContractionArgs, MapReduceArgs, ViewArgs
from .._ir.graph import Level, dtype_of, level_of, nodes_of, shape_of, sole_user, spec_of
from .._quant.scales import sparse_zero_point
from .._settings import Settings
from .choices import choice_of
from .int8_layers import statistics

_BF16, _F32 = torch.bfloat16, torch.float32


def _pays(settings: Settings) -> bool:
    return settings.isa is not None and has_bf16_dot(settings.isa) and not settings.uses_onednn


def _is_lowered(layer: Node) -> bool:
    return choice_of(layer).precision != "fp32"


def _origin(node: Node) -> Node:
    return _origin(ViewArgs(node).x) if node.target in movement.VIEWS else node


def _with_views(node: Node) -> list[Node]:
    return [node, *(view for user in node.users if user.target in movement.VIEWS for view in _with_views(user))]


def _readers(nodes: list[Node]) -> set[Node]:
    return {user for node in nodes for user in node.users} - set(nodes)


def _can_round(node: Node) -> bool:
    is_layer = node.target in (compute.linear, compute.conv)
    is_allowed = node.target is compute.map_reduce or (is_layer and _is_lowered(node))
    return is_allowed and dtype_of(node) == _F32 and level_of(node) is Level.RUNTIME


def _round(nodes: Iterable[Node]) -> None:
    for node in nodes:
        node.meta["spec"] = spec_of(node)._replace(dtype=_BF16)
        if node.target is compute.map_reduce:
            MapReduceArgs(node).formula = MapReduceArgs(node).formula.to(_BF16)
        elif node.target in compute.CONTRACTIONS:
            ContractionArgs(node).epilogue = ContractionArgs(node).epilogue.to(_BF16)


def _beside_input(layer: ContractionArgs) -> list[Node | None]:
    return [layer.weight, layer.bias, *layer.operands]


def narrow_attention(graph: Graph, settings: Settings) -> None:
    """Only where nothing else sees the rounded values, so a key-value cache stays as it is."""
    for attention in nodes_of(graph, compute.attention) if _pays(settings) else ():
        args = AttentionArgs(attention)
        origins = dict.fromkeys(map(_origin, (args.query, args.key, args.value)))
        before, after = [each for origin in origins for each in _with_views(origin)], _with_views(attention)
        readers = _readers(after)
        if (
            all(map(_can_round, origins))
            and shape_of(args.query)[-1] % 2 == 0
            and {args.mask, args.bias}.isdisjoint(before)
            and _readers(before) <= {attention}
            and all(layer.target is compute.linear and _is_lowered(layer) for layer in readers)
            and all(set(after).isdisjoint(_beside_input(ContractionArgs(layer))) for layer in readers)
        ):
            _round([*before, *after])


def _round_for_epilogues(conv: Node, readers: Collection[Node]) -> None:
    """If these are all convolutions in lower precision, and only their epilogues read it."""
    is_lowered = all(layer.target is compute.conv and _is_lowered(layer) for layer in (conv, *readers))
    if not (readers and is_lowered and _can_round(conv)) or any(
        ContractionArgs(each).sums_over(conv) for each in readers
    ):
        return
    for args in map(ContractionArgs, readers):
        places = [at for at, source in enumerate(args.operands, 1) if source is conv]
        args.epilogue = args.epilogue.substitute({at: operand(at, _BF16).to(_F32) for at in places})
    _round([conv])


def narrow_shortcuts(graph: Graph, settings: Settings) -> None:
    """A convolution that only another's epilogue reads is bound by the writing of its result."""
    for shortcut in nodes_of(graph, compute.conv) if _pays(settings) else ():
        if sole_user(shortcut):
            _round_for_epilogues(shortcut, list(shortcut.users))


def narrow_residual(x: Node, layers: Collection[Node], settings: Settings) -> None:
    """These layers are about to read a copy of it in bytes."""
    if _pays(settings) and not any(x in ContractionArgs(layer).operands for layer in layers):
        _round_for_epilogues(x, x.users.keys() - layers)


def _scales_by_token(layer: Node, inputs: list[Node]) -> bool:
    """Uncentred, as after an activation. Centring could magnify what rounding took from a large mean."""
    precision, scaling, seen = choice_of(layer)
    if (precision, scaling) != ("int8", "per_token") or not set(inputs).isdisjoint(
        _beside_input(ContractionArgs(layer))
    ):
        return False
    return seen is not None and sparse_zero_point(*statistics([layer])) is not None


def narrow_token_inputs(graph: Graph, settings: Settings) -> None:
    """A per-token layer reads its input twice, and then keeps fewer digits than bfloat16 has."""
    for layer in nodes_of(graph, compute.linear) if _pays(settings) else ():
        seen = _with_views(layer)
        readers = _readers(seen)
        if _can_round(layer) and readers and all(_scales_by_token(reader, seen) for reader in readers):
            _round(seen)

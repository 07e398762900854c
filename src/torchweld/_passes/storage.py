"""Stores in bfloat16 what passes between layers of lower precision, on a CPU that rounds to it in one instruction."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from .._codegen.dots import has_bf16_dot
from .._codegen.formula import operand
from .._ir import compute, movement
from .._ir.graph import Level, arguments, dtype_of, leaves, level_of, nodes_of, shape_of, sole_user, spec_of
from .._settings import Settings
from .choices import choice_of

_BF16, _F32 = torch.bfloat16, torch.float32
_FORMULA_AT = {compute.map_reduce: 0, compute.linear: 3, compute.conv: 3}


def _pays(settings: Settings) -> bool:
    return settings.isa is not None and has_bf16_dot(settings.isa) and not settings.uses_onednn


def _is_lowered(layer: Node) -> bool:
    return choice_of(layer).precision != "fp32"


def _origin(node: Node) -> Node:
    return _origin(arguments(node)[0]) if node.target in movement.VIEWS else node


def _with_views(node: Node) -> list[Node]:
    return [node, *(view for user in node.users if user.target in movement.VIEWS for view in _with_views(user))]


def _can_round(node: Node) -> bool:
    is_allowed = node.target is compute.map_reduce or _is_lowered(node)
    return is_allowed and node.target in _FORMULA_AT and dtype_of(node) == _F32 and level_of(node) is Level.RUNTIME


def _round(nodes: Iterable[Node]) -> None:
    for node in nodes:
        node.meta["spec"] = spec_of(node)._replace(dtype=_BF16)
        if (at := _FORMULA_AT.get(node.target)) is not None:  # type: ignore[arg-type]
            node.update_arg(at, arguments(node)[at].to(_BF16))


def narrow_attention(graph: Graph, settings: Settings) -> None:
    """Only where nothing else sees the rounded values, so a key-value cache stays as it is."""
    for attention in nodes_of(graph, compute.attention) if _pays(settings) else ():
        *inputs, mask = arguments(attention)[:4]
        origins = dict.fromkeys(map(_origin, inputs))
        before, after = [each for origin in origins for each in _with_views(origin)], _with_views(attention)
        readers = {user for node in after for user in node.users} - set(after)
        if (
            all(map(_can_round, origins))
            and shape_of(inputs[0])[-1] % 2 == 0
            and mask not in before
            and {user for node in before for user in node.users} <= {*before, attention}
            and all(layer.target is compute.linear and _is_lowered(layer) for layer in readers)
            and set(after).isdisjoint(source for layer in readers for source in leaves(layer.args[1:]))
        ):
            _round([*before, *after])


def narrow_shortcuts(graph: Graph, settings: Settings) -> None:
    """A convolution that only another's epilogue reads is bound by the writing of its result."""
    for shortcut in nodes_of(graph, compute.conv) if _pays(settings) else ():
        layer = sole_user(shortcut)
        if not (layer and layer.target is compute.conv and _is_lowered(layer) and _can_round(shortcut)):
            continue
        epilogue, operands = arguments(layer)[3:5]
        if shortcut not in layer.args[:3]:
            places = [at for at, source in enumerate(operands, 1) if source is shortcut]
            layer.update_arg(3, epilogue.substitute({at: operand(at, _BF16).to(_F32) for at in places}))
            _round([shortcut])

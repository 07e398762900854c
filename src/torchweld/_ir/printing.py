"""Graphs as text, for `TORCHWELD_DEBUG`."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .graph import Spec


def text_of(graph: Graph) -> str:
    return "\n".join(map(_line, graph.nodes))


def _line(node: Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    spec, level = node.meta.get("spec"), node.meta["level"].name.lower()
    kind = f": {str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}" if isinstance(spec, Spec) else ""
    if node.op == "placeholder":
        return f"{node.name}{kind} = input {node.meta['position']}  # {level}"
    arguments = [*map(_brief, node.args), *(f"{name}={_brief(value)}" for name, value in node.kwargs.items())]
    remarks = filter(None, (level, node.meta.get("module"), node.meta.get("reason")))
    name = getattr(node.target, "__name__", node.target)
    return f"{node.name}{kind} = {name}({', '.join(arguments)})  # {', '.join(remarks)}"


def _brief(value: object) -> str:
    return f"tensor{list(value.shape)}" if isinstance(value, torch.Tensor) else " ".join(repr(value).split())

"""What the tracer knows about ATen's operators."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import _torch
from .._torch import OpOverload

aten = torch.ops.aten

# Views that stay views in any layout. Any other is rebuilt from eager's strides.
LOGICAL_VIEWS = {
    *(aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach),
    *(aten.permute, aten.transpose, aten.t, aten.expand, aten.slice, aten.select),
    *(aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unbind),
}


def name_of(op: OpOverload) -> str:
    return op.overloadpacket.__name__


def is_mutable(op: OpOverload) -> bool:
    return _torch.schema_of(op).is_mutable


def bound_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return {parameter.name: value for parameter, value in zip(_torch.schema_of(op).arguments, args)} | kwargs


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """The operator that returns what this one writes to its first argument, or to `out`."""
    parameters = _torch.schema_of(op).arguments
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
    if op.namespace != "aten" or written not in ([parameters[0].name], ["out"]):
        return None
    name = name_of(op)
    stem = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    wanted = [(p.name, str(p.type)) for p in parameters if p.name != "out"]
    for packet in filter(None, (getattr(aten, stem, None), getattr(aten, f"{stem}_functional", None))):
        for twin in (getattr(packet, overload) for overload in packet.overloads()):
            if not is_mutable(twin) and [(p.name, str(p.type)) for p in _torch.schema_of(twin).arguments] == wanted:
                return twin
    return None


def writes_in_secret(op: OpOverload, arguments: dict[str, Any]) -> bool:
    """BatchNorm updates its statistics although its schema does not say so."""
    return (
        "batch_norm" in name_of(op) and arguments.get("training", False) and arguments.get("running_mean") is not None
    )


def is_random(op: OpOverload, arguments: dict[str, Any]) -> bool:
    if "scaled_dot_product" in name_of(op):
        return bool(arguments.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in op.tags


def is_known(op: OpOverload) -> bool:
    """Whether the operator can be trusted to do nothing but compute its result."""
    return op.namespace in ("aten", "prims", "torchweld") and bool(_torch.schema_of(op).returns)

"""IPEX's names for the steps of a fused graph."""

from __future__ import annotations

from torch.fx import Node

from ..._ir import compute, movement
from ..._ir.arguments import ContractionArgs, ConvArgs, MapReduceArgs, PermuteArgs, PoolArgs, ViewArgs
from ..._ir.graph import Level, level_of, shape_of
from ..._plan.plan import Placement

_PART_OF_A_LAYER = ("convolution", "addmm", "mm", "bmm", "batch_norm", "constant_pad_nd", "to int8", "to bf16")
_SPELLINGS = {"add": "sum", "hardtanh": "clamp", "silu": "swish"}
_IPEX_FUSIONS = [name.split("_") for name in ("sum_relu", "sum", "relu", "swish", "sigmoid", "clamp", "elu", "gelu")]
_ATEN_NAMES = {"to int8": "quantize", "to bf16": "to", "to_copy": "to", "copy": "contiguous"}


def _short(name: str) -> str:
    for known in ("batch_norm", "layer_norm", "group_norm", "scaled_dot_product"):
        if known in name:
            return "scaled_dot_product_attention" if known == "scaled_dot_product" else known
    return _ATEN_NAMES.get(name, name.removesuffix("_with_indices"))


def fused_onto(layer: Node) -> list[str]:
    names = (name if name.startswith("to ") else _short(name) for name in layer.meta["operators"])
    fused = "_".join(
        _SPELLINGS.get(name, name) for name in names if name not in _PART_OF_A_LAYER and " merged" not in name
    )
    if not any(level_of(operand) is Level.RUNTIME for operand in ContractionArgs(layer).operands):
        fused = fused.replace("sum", "add")  # a sum is with another tensor
    parts = fused.replace("sigmoid_mul", "swish").split("_") if fused else []
    # A step that begins as one of IPEX's fusions has its name, whatever arithmetic rides along.
    return next((known for known in _IPEX_FUSIONS if parts[: len(known)] == known), parts)


def _is_channel_shuffle(node: Node) -> bool:
    node = ViewArgs(node).x if node.target is movement.reshape else node
    if node.target is not movement.permute or PermuteArgs(node).order != (0, 2, 1, 3, 4):
        return False
    split = ViewArgs(node).x
    return split.target is movement.reshape and shape_of(ViewArgs(split).x)[2:] == shape_of(split)[3:]


def kind_of(step: Placement, fuses: bool) -> str:
    node = step.node
    if step.operators == ("copy",):
        return "ipex::shuffle_2d" if fuses and _is_channel_shuffle(node) else "aten::contiguous"
    if node.target is compute.conv:
        family = "conv_transpose" if ConvArgs(node).geometry.transposed else "conv"
        names = [f"{family}{len(shape_of(node)) - 2}d", *fused_onto(node)]
    elif node.target in compute.CONTRACTIONS:
        names = [node.target.__name__, *fused_onto(node)]  # type: ignore[union-attr]
    else:
        names = [_short(name) for name in step.operators]
    return f"{'ipex' if len(names) > 1 else 'aten'}::{'_'.join(names)}"


def entry_name(node: Node) -> str | None:
    """The node's name in a configure file, if it is quantizable."""
    if node.target is compute.conv:
        return "_".join(["Convolution", *(name.title() for name in ("sum", "relu") if name in fused_onto(node))])
    if node.target is compute.linear:
        return "LinearFuseEltwise" if fused_onto(node) else "Linear"
    if node.target is compute.pool:
        pool = PoolArgs(node)
        return {"max": "MaxPooling", "mean": "AvgPool2d" if pool.geometry else "AdaptiveAvgPool2d"}.get(pool.kind)
    if node.target is not compute.map_reduce:
        return None
    last, args = _short(node.meta["operators"][-1]), MapReduceArgs(node)
    if last == "mean" and len(args.shape) == 4 and tuple(args.axes) == (2, 3):
        return "AdaptiveAvgPool2d"
    return {"relu": "Relu", "batch_norm": "BatchNorm"}.get(last)

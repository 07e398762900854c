"""Folds a contraction's neighbours into its weights or its geometry."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .._codegen.formula import operand
from .._ir import compute, movement
from .._ir.arguments import ContractionArgs, ConvArgs, MapReduceArgs, PadArgs
from .._ir.compute import SUM
from .._ir.graph import erase_unused, is_constant, joined_operators, nodes_of, replace, shape_of, sole_user
from .lowering.builder import Builder

_SCALE_AND_SHIFT = SUM * operand(1, torch.float32) + operand(2, torch.float32)


def _is_per_channel(vector: Node, layer: Node) -> bool:
    shape = shape_of(layer)
    along_channels = shape[-1:] if layer.target is compute.linear else (shape[1], *[1] * (len(shape) - 2))
    return is_constant(vector) and shape_of(vector) == along_channels


def fold_batch_norm(graph: Graph) -> None:
    """layer(x) * scale + shift, with constants for each output channel, becomes a layer with other weights."""
    for layer in nodes_of(graph, compute.conv, compute.linear):
        args, norm = ContractionArgs(layer), sole_user(layer)
        if not norm or norm.target is not compute.map_reduce or MapReduceArgs(norm).formula is not _SCALE_AND_SHIFT:
            continue
        source, scale, shift = MapReduceArgs(norm).operands
        weight, bias = args.weight, args.bias
        if not (source is layer and args.epilogue is SUM and is_constant(weight) and is_constant(bias)):
            continue
        if args.has_experts or not (_is_per_channel(scale, layer) and _is_per_channel(shift, layer)):
            continue
        with graph.inserting_before(norm):
            b, channels = Builder(graph, layer), shape_of(weight)[:1]
            by_filter = b.reshape(scale, (*channels, *[1] * (len(shape_of(weight)) - 1)))
            scale, shift = b.reshape(scale, channels), b.reshape(shift, channels)
            weight = b.map(lambda w, s: w * s, weight, by_filter)
            weight.meta["row_scales"] = scale
            bias = b.map(lambda x, s, t: x * s + t, bias, scale, shift) if bias else shift
            folded = b.add_result(layer.target, *args.replacing(weight=weight, bias=bias))  # type: ignore[arg-type]
        folded.meta["operators"] = joined_operators([layer, norm])
        replace(norm, folded)


def fold_padding(graph: Graph) -> None:
    """A convolution pads with zeros by itself, unevenly too."""
    for conv in nodes_of(graph, compute.conv):
        args = ConvArgs(conv)
        padded, geometry = args.x, args.geometry
        if padded.target is not movement.pad or geometry.transposed:
            continue
        pad = PadArgs(padded)
        grows = all(isinstance(amount, int) and amount >= 0 for amount in (*pad.before, *pad.after))
        if pad.value == 0 and grows and not any((*pad.before[:2], *pad.after[:2])):
            before = tuple(own + more for own, more in zip(geometry.before, pad.before[2:]))
            after = tuple(own + more for own, more in zip(geometry.after, pad.after[2:]))
            args.x, args.geometry = pad.x, geometry._replace(before=before, after=after)
            conv.meta["operators"] = joined_operators([padded, conv])
            erase_unused(padded)

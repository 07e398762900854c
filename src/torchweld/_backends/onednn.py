"""Linear and convolution layers on the oneDNN that torch bundles. It is the way to AMX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._codegen.formula import Formula, apply, operand
from .._ir import compute
from .._ir.arguments import ContractionArgs, ConvArgs
from .._ir.compute import SUM, ConvGeometry
from .._ir.graph import dtype_of, is_constant
from .._kernels.map_reduce import launch_map_reduce
from .._passes.lowering.elementwise import gelu
from .._runtime.views import View, dense_strides
from .aten import conform
from .planner import Planner, axis_last, precision_name

mkldnn, quantized = torch.ops.mkldnn, torch.ops.onednn
_DTYPES = torch.float32, torch.bfloat16, torch.int8
_Function = Callable[[Tensor], Tensor]


class _PostOp(NamedTuple):
    name: str = "none"
    algorithm: str = ""


# oneDNN's ReLU and clamps turn NaN into a number, so they are left to the generated epilogue.
_POST_OPS: dict[_PostOp, Callable[[Formula], Formula]] = {
    _PostOp("gelu", "none"): gelu,
    _PostOp("gelu", "tanh"): lambda x: gelu(x, "tanh"),
    _PostOp("swish"): lambda x: x * apply("sigmoid", x),
    _PostOp("tanh"): lambda x: apply("tanh", x),
}


def _without(formula: Formula, part: Formula) -> Formula | None:
    """The formula with the sum in the place of `part`, if it reads the sum in no other way."""
    hole = operand(-1, part.dtype)
    rest = formula.fold(lambda term, args: Formula(term.op, term.dtype, tuple(args), term.detail), {part: hole})
    return None if SUM in rest.terms or hole not in rest.terms else rest.substitute({-1: SUM})


class OneDnn:
    NAME = "onednn"

    def __init__(self, takes_fp32: bool) -> None:
        self._takes_fp32 = takes_fp32

    def decline(self, planner: Planner, node: Node) -> str | None:
        if node.target not in (compute.linear, compute.conv) or not torch.backends.mkldnn.is_available():
            return "not a layer that oneDNN has"
        args = ContractionArgs(node)
        if not (is_constant(args.weight) and is_constant(args.bias)):
            return "the weight is not constant"
        if args.has_experts:
            return "the layer has experts"
        if 0 in planner.shape(node) or 0 in planner.shape(args.x):
            return "a tensor is empty"
        dtype = dtype_of(args.weight)
        if dtype not in _DTYPES or (dtype == torch.float32 and not self._takes_fp32):
            return f"not used for {dtype}"
        if dtype == torch.bfloat16 and not mkldnn._is_mkldnn_bf16_supported():
            return "oneDNN has no bf16 on this CPU"
        geometry = _geometry(planner, node)
        if geometry and (geometry.transposed or geometry.before != geometry.after):
            return "the convolution is transposed or unevenly padded"
        return None

    def plan(self, planner: Planner, node: Node) -> View:
        args, geometry = ContractionArgs(node), _geometry(planner, node)
        dtype, shape = dtype_of(args.weight), planner.shape(node)
        planner.precision = precision_name(dtype)
        order = axis_last(len(shape), 1) if geometry else None
        source = planner.view(args.x)
        source = planner.laid_out(source, dense_strides(source.shape, order), None if dtype == torch.int8 else dtype)
        layer, epilogue = (_int8_layer if dtype == torch.int8 else _float_layer)(planner, args, geometry)
        sums = planner.external(torch.float32 if dtype == torch.int8 else dtype, shape, dense_strides(shape, order))
        planner.call(lambda tensor: [conform(layer(tensor), sums)], [source], [sums.buffer])
        if epilogue is SUM.to(sums.dtype):
            return sums
        formula = epilogue.substitute({0: operand(0, sums.dtype).to(torch.float32)})
        result = planner.new(node, order)
        planner.steps += launch_map_reduce(planner.machine, formula, [sums, *map(planner.view, args.operands)], result)
        return result


def _geometry(planner: Planner, node: Node) -> ConvGeometry | None:
    return planner.sizes.within(ConvArgs(node).geometry) if node.target is compute.conv else None


def _split_post_op(epilogue: Formula, allowed: Sequence[str]) -> tuple[_PostOp, Formula]:
    for post_op, function in _POST_OPS.items():
        if post_op.name in allowed and (rest := _without(epilogue, function(SUM))):
            return post_op, rest
    return _PostOp(), epilogue


def _planar(geometry: ConvGeometry) -> ConvGeometry:
    """oneDNN's 1-D convolution is a 2-D one of one row."""
    if len(geometry.stride) > 1:
        return geometry
    stride, dilation, padding = (1, *geometry.stride), (1, *geometry.dilation), (0, *geometry.before)
    return geometry._replace(stride=stride, dilation=dilation, before=padding, after=padding)


def _as_plane(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


def _on_planes(conv: _Function) -> _Function:
    return lambda x: conv(x.unsqueeze(2)).squeeze(2) if x.dim() == 3 else conv(x)


def _on_rows(linear: _Function) -> _Function:
    return lambda x: linear(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def _float_layer(planner: Planner, args: ContractionArgs, geometry: ConvGeometry | None) -> tuple[_Function, Formula]:
    (name, algorithm), epilogue = _split_post_op(args.epilogue, ("gelu", "swish", "tanh"))
    weight, bias, dtype = args.weight, args.bias, dtype_of(args.weight)
    shift = bias and planner.constants.get(bias, ("dense", dtype), lambda value: value.to(dtype).contiguous())
    if geometry is None:
        packed = planner.constants.get(
            weight, "onednn", lambda value: mkldnn._reorder_linear_weight(value.contiguous())
        )
        return _on_rows(lambda x: mkldnn._linear_pointwise(x, packed, shift, name, [], algorithm)), epilogue
    planar = _planar(geometry)
    settings = planar.before, planar.stride, planar.dilation, planar.groups

    def pack(value: Tensor) -> Tensor:
        return mkldnn._reorder_convolution_weight(_as_plane(value).contiguous(), *settings)

    filters = planner.constants.get(weight, ("onednn", geometry), pack)
    post_op = name, (), algorithm
    return _on_planes(lambda x: mkldnn._convolution_pointwise(x, filters, shift, *settings, *post_op)), epilogue


def _int8_layer(planner: Planner, args: ContractionArgs, geometry: ConvGeometry | None) -> tuple[_Function, Formula]:
    weight, zero_point, epilogue, operands = args.weight, args.zero_point, args.epilogue, args.operands
    columns = planner.shape(weight)[0]
    units, shift, post_op = torch.ones(columns), None, _PostOp()
    # With static scales, oneDNN can turn the sums into real numbers itself, and go on from there.
    real = next((term for term in epilogue.terms if term.op == "fma" and term.args[0] is SUM), None)
    is_static = real is not None and all(each.op == "operand" for each in real.args[1:])
    if real is not None and is_static and (rest := _without(epilogue, real)):
        units, shift = (planner.known(operands[term.detail - 1]).flatten().contiguous() for term in real.args[1:])
        post_op, epilogue = _split_post_op(rest, ("swish",) if geometry else ("gelu",))
    zeros = torch.zeros(columns, dtype=torch.int64)
    result = 1.0, 0, torch.float32, post_op.name, (), post_op.algorithm
    if geometry is None:
        packed = planner.constants.get(
            weight, "onednn", lambda value: quantized.qlinear_prepack(value.contiguous(), None)
        )

        def linear(x: Tensor) -> Tensor:
            return quantized.qlinear_pointwise(x, 1.0, zero_point, packed, units, zeros, shift, *result)

        return _on_rows(linear), epilogue
    planar = _planar(geometry)
    settings = planar.stride, planar.before, planar.dilation, planar.groups

    def pack(value: Tensor) -> Tensor:
        return quantized.qconv_prepack(_as_plane(value).contiguous(), units, 1.0, zero_point, *settings, None)

    filters = planner.constants.get(weight, ("onednn", geometry, zero_point), pack)

    def conv(x: Tensor) -> Tensor:
        return quantized.qconv_pointwise(x, 1.0, zero_point, filters, units, zeros, shift, *settings, *result)

    return _on_planes(conv), epilogue

"""Operators that compute. In an epilogue, operand 0 is the float32 sum and the others are `operands`.

An int8 layer has int8 weights and a uint8 input, in which `zero_point` stands for zero.

`live`, `runs`, `queries` and `keys` say which positions matter, as in `padding.py`. A kernel may skip the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._codegen.formats import WeightFormat
from .._codegen.formula import REDUCTIONS, Formula, operand
from .._codegen.primitives import PRIMITIVES
from .grouped import decoded_weights, rounded_inputs
from .movement import pad

SUM = operand(0, torch.float32)


def _take(source: Tensor, indices: list[Tensor], wraps: bool) -> Tensor:
    if not wraps and any((index < 0).any() for index in indices):
        raise IndexError("index out of range")
    rest = source.shape[len(indices) :]
    grids = [torch.arange(size).view(-1, *[1] * (len(rest) - axis - 1)) for axis, size in enumerate(rest)]
    return source[tuple(index.long() for index in (*indices, *grids))]


def map_reduce(
    formula: Formula,
    operands: Sequence[Tensor],
    shape: Sequence[int],
    axes: Sequence[int],
    collapse: bool,
    live: Tensor | None = None,
) -> Tensor:
    """The formula over operands that broadcast to `shape`, with its reductions over `axes`.

    With `collapse`, those axes have size one in the result. The source of a `take` has its indexed axes first.
    """

    def visit(term: Formula, inputs: list[Tensor]) -> Tensor:
        if term.op == "operand":
            return operands[term.detail]
        if term.op == "constant":
            return torch.tensor(term.detail, dtype=torch.float64 if term.dtype.is_floating_point else None).to(
                term.dtype
            )
        if term.op == "cast":
            return inputs[0].to(term.dtype)
        if term.op == "take":
            return _take(operands[term.detail[0]], inputs, term.detail[1])
        if term.op in REDUCTIONS:
            value = inputs[0].expand(shape)
            for axis in axes:
                value = getattr(value, term.op)(axis, keepdim=True)
            return value.to(term.dtype)
        return PRIMITIVES[term.op].definition(*inputs)

    return formula.fold(visit).expand([1 if collapse and axis in axes else size for axis, size in enumerate(shape)])


def _finish(total: Tensor, epilogue: Formula, operands: Sequence[Tensor]) -> Tensor:
    return map_reduce(epilogue, [total, *operands], total.shape, (), False)


def _wide(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    epilogue: Formula,
    operands: Sequence[Tensor],
    zero_point: int = 0,
    format: WeightFormat | None = None,
    ends: Tensor | None = None,
    runs: Tensor | None = None,
    in_backward: bool = False,
) -> Tensor:
    """With a `format`, the weight is in that, and the input is rounded in the same groups.

    With `ends`, it is the weights of several experts, one below another. Each takes the input's rows up to its end.
    """
    if format:
        x, weight = rounded_inputs(x, format), decoded_weights(weight, format, x.shape[-1])
    if ends is not None:
        pairs = zip(x.tensor_split(ends[:-1]), weight.chunk(len(ends)))
        return _finish(torch.cat([F.linear(rows.float(), each.float()) for rows, each in pairs]), epilogue, operands)
    return _finish(F.linear(x.float() - zero_point, weight.float(), _wide(bias)), epilogue, operands)


def matmul(x: Tensor, weight: Tensor, bias: None, epilogue: Formula, operands: Sequence[Tensor]) -> Tensor:
    """Batched: both sides have three axes. A constant weight with fewer matrices is repeated."""
    weight = weight if len(weight) in (0, len(x)) else weight.repeat(len(x) // len(weight), 1, 1)
    return _finish(torch.bmm(x.float(), weight.float()), epilogue, operands)


class ConvGeometry(NamedTuple):
    """A transposed convolution's padding crops its result, and is negative where there is output padding."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int
    transposed: bool


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    epilogue: Formula,
    operands: Sequence[Tensor],
    geometry: ConvGeometry,
    zero_point: int = 0,
) -> Tensor:
    """The weight's axes are (out channel, in channel of the group, *taps), transposed or not."""
    stride, dilation, before, after, groups, transposed = geometry
    none = [0] * len(stride)
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    x = x.float() - zero_point
    x = x if transposed else pad(x, before, after, 0)
    total = torch.convolution(x, weight.float(), None, stride, none, dilation, transposed, none, groups)
    if transposed:
        total = pad(total, [-amount for amount in before], [-amount for amount in after], 0)
    return _finish(total if bias is None else total + bias.view(-1, *[1] * len(stride)), epilogue, operands)


CONTRACTIONS = (linear, matmul, conv)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    causal: bool,
    queries: Tensor | None = None,
    keys: Tensor | None = None,
    fill: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The axes are (batch, head, position, feature). The mask is added to the scores.

    With a `fill` it is a plain softmax, which gives NaN for a row with no key. That value in the mask replaces a score,
    with its `bias`.
    """
    if fill is not None:
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        scores = query.float() @ key.float().mT * (1 if scale is None else scale)
        scores = scores if bias is None else scores + bias
        scores = scores if mask is None else torch.where(mask == fill, mask, scores + mask)
        return (scores.softmax(-1) @ value.float()).to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True)


def log_sum_exp(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """Of each row of attention's scores."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    inputs = (each.contiguous() for each in (query, key, value))
    return flash(*inputs, 0.0, causal, attn_mask=mask, scale=scale)[1]


def running_sum(x: Tensor) -> Tensor:
    return x.cumsum(-1, dtype=x.dtype)


def bags(
    table: Tensor, indices: Tensor, offsets: Tensor, factors: Tensor | None, mode: str, has_last: bool, skipped: int
) -> Tensor:
    """As `EmbeddingBag`. `skipped` is the padding's index, or -1."""
    padding = None if skipped < 0 else skipped
    options: dict[str, Any] = {"per_sample_weights": factors, "include_last_offset": has_last, "padding_idx": padding}
    return F.embedding_bag(indices, table, offsets, mode=mode, **options)


class PoolGeometry(NamedTuple):
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool
    counts_padding: bool = True
    divisor: int | None = None


def pool(x: Tensor, kind: str, size: Sequence[int], geometry: PoolGeometry | None) -> Tensor:
    """`kind` is "mean", "max" or "argmax". With no geometry, pooling is adaptive."""
    name = f"{'adaptive_' * (geometry is None)}{'avg' if kind == 'mean' else 'max'}_pool{len(size)}d"
    if not x.is_floating_point():
        return pool(x.float(), kind, size, geometry).to(x.dtype)
    settings: tuple[object, ...] = (size,)
    if geometry is not None:
        taps, stride, padding, dilation, ceil_mode, counts_padding, divisor = geometry
        rest = (ceil_mode, counts_padding, divisor) if kind == "mean" else (dilation, ceil_mode)
        settings = taps, stride, padding, *rest
    if kind == "mean":
        return getattr(F, name)(x, *settings)
    maxima, places = getattr(F, name)(x, *settings, return_indices=True)
    return places if kind == "argmax" else maxima

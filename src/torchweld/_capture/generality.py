"""Places where torch would tie a trace to its sizes for no reason that matters to the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._ir.graph import Size


def choosing_freely(select_backend: Callable[..., Any]) -> Callable[..., Any]:
    """Torch picks another convolution at batch 16. Only on volumes does that change the result's layout."""

    def select(source: torch.Tensor, *args: object, **kwargs: object) -> Any:
        batch = source.shape[0] if 0 < source.dim() <= 4 else None
        if isinstance(batch, torch.SymInt) and (batch.node.hint or 0) > 0:
            # The other sizes stay symbolic, since the choice also checks them against the weight.
            source = source.new_empty_strided((batch.node.hint, *source.shape[1:]), source.stride())
        return select_backend(source, *args, **kwargs)

    return select


def deciding_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """A flag such as `is_causal=length > 1` is symbolic, which the operator refuses. Asking makes it a guard."""

    def decided(value: object) -> Any:
        return bool(value) if isinstance(value, torch.SymBool) else value

    return lambda *args, **kwargs: function(*map(decided, args), **{name: decided(v) for name, v in kwargs.items()})


def matching_sizes(attention: Callable[..., Any]) -> Callable[..., Any]:
    """Newer torch takes its fused attention only for sizes known to match and not to be zero. Asking makes guards."""

    def matched(tensor: Any, sizes: Sequence[Size]) -> Any:
        for axis in range(-min(tensor.dim(), len(sizes)), 0):
            size = tensor.shape[axis]
            if not bool(size == sizes[axis]) and isinstance(size, torch.SymInt) and size == 1:
                tensor = tensor.narrow(axis, 0, 1)
        return tensor

    def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if query.dim() == key.dim() == value.dim() == 4:
            for other in (key, value):
                bool(other.shape[0] == query.shape[0])
                bool(other.shape[1] > 0 and query.shape[1] % other.shape[1] == 0)
                bool(other.shape[1] == key.shape[1])
                bool(other.shape[3] == query.shape[3])
            for length in (query.shape[2], key.shape[2]):
                bool(length != 0)
            attn_mask = attn_mask if attn_mask is None else matched(attn_mask, (*query.shape[:3], key.shape[2]))
        return attention(query, key, value, attn_mask, *args, **kwargs)

    return attend if torch.__version__ >= "2.14" else attention


def keeping_shape(reshape: Callable[..., Any]) -> Callable[..., Any]:
    """To find the strides of a reshape, torch asks which sizes are one, even if the shape stays as it is."""

    def reshaped(tensor: torch.Tensor, *args: object, **kwargs: object) -> Any:
        sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
        if not kwargs and len(sizes) == tensor.dim() > 0 and all(isinstance(s, (int, torch.SymInt)) for s in sizes):
            others = [size for size, own in zip(sizes, tensor.shape) if not statically_known_true(size == own)]
            is_same = not others or (len(others) == 1 and type(others[0]) is int and others[0] == -1)
            if is_same and statically_known_true(tensor.numel() > 0):
                return torch.ops.aten.alias(tensor)
        return reshape(tensor, *args, **kwargs)

    return reshaped

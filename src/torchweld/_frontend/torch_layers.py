"""Torch's attention layers, whose fused paths for inference give other answers than the paths that a trace takes.

Those paths read any mask as true or false, give NaN where a query has no key left, and skip trailing padding.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._capture.errors import NeedsPython
from .recurrent import prepare_copy


def keep_eager_behaviour(root: nn.Module) -> None:
    """Prepares a throwaway copy for tracing, before the tracer's own hooks are added."""
    for module in root.modules():
        forward = None if "forward" in vars(module) else type(module).forward
        if forward is nn.MultiheadAttention.forward and _has_fused_attention(module):
            vars(module)["forward"] = types.MethodType(_attention, module)
        elif forward is nn.TransformerEncoderLayer.forward and _has_fused_layer(module):
            vars(module)["forward"] = types.MethodType(_layer, module)
        elif isinstance(module, nn.RNNBase):
            prepare_copy(module)
        elif isinstance(module, nn.TransformerEncoder) and _may_nest(module):
            module.use_nested_tensor = False
            if forward is nn.TransformerEncoder.forward:
                vars(module)["forward"] = types.MethodType(_encoder, module)
            else:
                module.layers[0].register_forward_pre_hook(_refuse_padding, with_kwargs=True)


def _has_fused_attention(attention: Any) -> bool:
    is_plain = attention.bias_k is None and attention.bias_v is None and not attention.add_zero_attn
    return is_plain and not attention.training and _is_fusable(attention)


def _is_fusable(attention: nn.MultiheadAttention) -> bool:
    has_one_projection = _torch.has_one_projection(attention) and attention.in_proj_bias is not None
    return has_one_projection and attention.batch_first and attention.num_heads % 2 == 0


def _has_fused_layer(layer: Any) -> bool:
    has_hooks = any(
        vars(module)[name] for module in layer.modules() for name in (_torch.FORWARD_PRE_HOOKS, _torch.FORWARD_HOOKS)
    )
    if layer.training or has_hooks or not isinstance(layer.self_attn, nn.MultiheadAttention):
        return False
    return _is_fusable(layer.self_attn) and bool(layer.activation_relu_or_gelu) and layer.norm1.eps == layer.norm2.eps


def _may_nest(encoder: nn.TransformerEncoder) -> bool:
    return getattr(encoder, "use_nested_tensor", False) and len(encoder.layers) > 0 and not encoder.layers[0].training


def _is_inference(x: Tensor, weights: Iterable[Tensor]) -> bool:
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights))
    is_enabled = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    return is_enabled and x.dim() == 3 and not needs_gradient


def _as_flags(mask: Tensor | None) -> Tensor | None:
    return mask != 0 if mask is not None and mask.is_floating_point() else mask


def _nan_without_keys(result: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """The masks are boolean. `mask` may have an axis for batch and heads, and one head's NaN reaches every feature."""
    hidden = None if padding is None else padding[:, None, None, :]
    if mask is not None:
        mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (result.shape[0], -1))
        hidden = mask if hidden is None else mask | hidden
    if hidden is not None:
        result = result + torch.where(hidden.all(3).any(1)[..., None], torch.nan, -0.0).to(result.dtype)
    return result.contiguous()


def _batch_first_attention(self: nn.MultiheadAttention, x: Tensor, padding: Tensor) -> Tensor:
    """torch's own code joins the batch with other axes, after which no pass can tell which rows are padding."""
    projected = F.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, 2)
    query, key, value = (each.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for each in projected)
    mask = (~padding if padding.dtype == torch.bool else padding.to(x.dtype))[:, None, None]
    heads = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
    result = F.linear(heads, self.out_proj.weight, self.out_proj.bias)
    return result.transpose(0, 1).contiguous().transpose(0, 1)  # as torch lays it out


def _attention(
    self: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    has_flags = all(mask is None or mask.dtype == torch.bool for mask in (attn_mask, key_padding_mask))
    is_self_attention = query is key is value and query.dtype == self.in_proj_weight.dtype
    is_fused = has_flags and is_self_attention and _is_inference(query, self.parameters())
    options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal and not is_fused
    is_plain = attn_mask is None and is_self_attention and not (need_weights or is_causal)
    fits = key_padding_mask is not None and key_padding_mask.shape == query.shape[:2]
    if key_padding_mask is not None and is_plain and fits and _is_inference(query, self.parameters()):
        result, weights = _batch_first_attention(self, query, key_padding_mask), None
    else:
        result, weights = nn.MultiheadAttention.forward(self, query, key, value, *options)
    return _nan_without_keys(result, attn_mask, key_padding_mask) if is_fused else result, weights


def _layer(
    self: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    if not _is_inference(src, self.parameters()):
        return nn.TransformerEncoderLayer.forward(self, src, src_mask, src_key_padding_mask, is_causal)
    mask, padding = _as_flags(src_mask), _as_flags(src_key_padding_mask)
    return _nan_without_keys(nn.TransformerEncoderLayer.forward(self, src, mask, padding), mask, padding)


def _encoder(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Eager drops trailing padding by way of a nested tensor, and puts zeros in its place."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _is_inference(src, self.layers[0].parameters()):
        return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)
    if not getattr(self, "mask_check", True) or (
        torch.is_grad_enabled() and any(p.requires_grad for p in self.layers.parameters())
    ):
        raise NeedsPython("a TransformerEncoder nests its input")
    flags = padding != 0
    is_trailing = (flags[:, 1:] | ~flags[:, :-1]).all()

    def zero_padding(layer: nn.Module, args: object, output: Tensor) -> Tensor:
        return output.masked_fill((flags & is_trailing)[..., None], 0)

    # An empty row ends as zeros. With no key it would be NaN on the way, and send the call to eager.
    padding = padding.masked_fill(flags.all(1, keepdim=True) & is_trailing, 0)
    with self.layers[-1].register_forward_hook(zero_padding):
        return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)


def _refuse_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    has_padding = kwargs.get("src_key_padding_mask") is not None and kwargs.get("src_mask") is None
    if has_padding and args and _is_inference(args[0], layer.parameters()):
        raise NeedsPython("a TransformerEncoder with a forward of its own may nest its input")

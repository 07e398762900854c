"""Torch's own layers whose behaviour in eager a plain trace would miss."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def keep_eager_behaviour(root: nn.Module) -> None:
    """Prepares a throwaway copy for tracing."""
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            _zero_padding(module)


def _zero_padding(encoder: nn.TransformerEncoder) -> None:
    """Without gradients, eager drops trailing padding by way of a nested tensor, and puts zeros in its place."""

    def after_last_layer(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        mask = kwargs.get("src_key_padding_mask")
        nested = torch.backends.mha.get_fastpath_enabled() and output.dim() == 3 and not output.requires_grad
        if mask is None or kwargs.get("src_mask") is not None or not nested:
            return output
        padding = mask != 0
        is_trailing = (padding[:, 1:] | ~padding[:, :-1]).all()
        return output.masked_fill((padding & is_trailing)[..., None], 0)

    encoder.layers[-1].register_forward_hook(after_last_layer, with_kwargs=True)

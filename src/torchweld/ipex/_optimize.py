"""IPEX 2.x's entry point."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import _api
from .._frontend.forward import forwards_of, install


def optimize(
    model: nn.Module,
    dtype: torch.dtype | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    level: str = "O1",
    inplace: bool = False,
    conv_bn_folding: bool | None = None,
    linear_bn_folding: bool | None = None,
    weights_prepack: bool | None = None,
    replace_dropout_with_identity: bool | None = None,
    optimize_lstm: bool | None = None,
    split_master_weight_for_bf16: bool | None = None,
    fuse_update_step: bool | None = None,
    auto_kernel_selection: bool | None = None,
    sample_input: object = None,
    graph_mode: bool | None = None,
    concat_linear: bool | None = None,
) -> Any:
    """`torchweld.optimize` under IPEX's signature. Only `dtype`, `level` and `inplace` have an effect.

    The result shares the model's parameters, so the optimizer comes back as it is.
    """
    if level not in ("O0", "O1"):
        raise ValueError(f"level={level!r} is not 'O0' or 'O1'")
    if dtype not in (None, torch.float32, torch.bfloat16):
        raise ValueError(f"dtype={dtype!r} is not torch.float32 or torch.bfloat16")
    fast = model if level == "O0" else _api.optimize(model, dtype=dtype)
    if inplace and fast is not model:
        install(model, forwards_of(fast)[""].settings)
        fast = model
    return fast if optimizer is None else (fast, optimizer)

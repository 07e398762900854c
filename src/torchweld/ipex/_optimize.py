"""IPEX 2.x's entry points for any model."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import nn

from ._models import optimized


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
    return with_optimizer(model if level == "O0" else optimized(model, dtype, inplace, sample_input), optimizer)


def with_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Any:
    return model if optimizer is None else (model, optimizer)


def fast_bert(
    model: nn.Module,
    dtype: torch.dtype = torch.float,
    optimizer: torch.optim.Optimizer | None = None,
    unpad: bool = False,
) -> Any:
    """As `optimize`, for any model. `unpad` has no effect: padding is skipped wherever the answer allows."""
    return optimize(model, dtype, optimizer)


def set_logging_level(level: int | str) -> None:
    """Of torchweld's logger."""
    logging.getLogger("torchweld").setLevel(level)


def enable_onednn_fusion(enabled: bool) -> None:
    """Has no effect: torchweld always fuses."""


def has_xpu() -> bool:
    return False

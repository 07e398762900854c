"""IPEX's entry point for language models."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from ._missing import check_device, lacking
from ._models import optimized
from ._optimize import with_optimizer
from .quantization._configs import Config, scheme_of
from .quantization._prepared import quantized, read_summary

__all__ = ["optimize"]
__path__: list[str] = []  # so that an import of a submodule is told what to use instead


def optimize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    dtype: torch.dtype = torch.float,
    inplace: bool = False,
    device: str = "cpu",
    quantization_config: Config | None = None,
    qconfig_summary_file: str | os.PathLike[str] | None = None,
    low_precision_checkpoint: object = None,
    sample_inputs: object = None,
    deployment_mode: bool = True,
    cache_weight_for_large_batch: bool = False,
) -> Any:
    """`torchweld.optimize` under IPEX's signature, for any model. The last three options have no effect."""
    check_device(device, "cpu")
    if low_precision_checkpoint is not None:
        raise NotImplementedError(
            "low_precision_checkpoint is not supported: torchweld has its own format for int4. "
            "torchweld.optimize(model, dtype=torch.int4, calibration=batches) rounds the weights as GPTQ does"
        )
    scheme = None if quantization_config is None else scheme_of(quantization_config)
    if qconfig_summary_file is not None and scheme is None:
        raise ValueError("qconfig_summary_file needs the quantization_config that it was calibrated with")
    recipe = read_summary(qconfig_summary_file, model, scheme) if qconfig_summary_file and scheme else None
    if scheme and (recipe or not scheme.needs_calls):
        return with_optimizer(quantized(model, scheme, recipe, dtype, inplace), optimizer)
    if scheme and deployment_mode:
        warnings.warn(
            "the model is not quantized, since this quantization_config needs calibration: pass the model to "
            "ipex.quantization.prepare, or pass qconfig_summary_file",
            stacklevel=2,
        )
    return with_optimizer(optimized(model, dtype, inplace), optimizer)


@contextmanager
def OnDevice(dtype: torch.dtype, device: str | torch.device = "meta", enabled: bool = True) -> Iterator[None]:
    """Tensors are made with this dtype and on this device. On "meta", a model is built without its weights."""
    if not enabled:
        yield
        return
    check_device(device, "meta", "cpu")
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def set_optimized_model_for_generation(
    model: nn.Module, optimized_model: nn.Module, first_token_optimized_model: nn.Module | None = None
) -> nn.Module:
    """Has a model, which need have no weights, generate by means of one that was loaded."""
    vars(model)["generate"] = optimized_model.generate
    return model


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(lacking(f"llm.{name}"))

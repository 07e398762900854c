"""A torch model in the form that exporters take."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from benchmarks import models, tensors


class _TensorsOnly(nn.Module):
    def __init__(self, model: nn.Module, keywords: list[str]) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = tensors.to_arguments(inputs, self.keywords)
        return tuple(tensors.leaves(self.model(*args, **kwargs)))


@dataclass(frozen=True)
class Source:
    module: nn.Module
    example: tuple[torch.Tensor, ...]
    is_transformer: bool
    # None unless the model is to be quantized.
    calibration: list[list[np.ndarray]] | None


def load(name: str, quantize: bool, batch: int = 1) -> Source:
    model, args, kwargs = models.load(name, batch)
    return Source(
        module=_TensorsOnly(model, list(kwargs)).eval(),
        example=tuple(tensors.leaves((args, kwargs))),
        is_transformer=models.MODELS[name].is_transformer,
        calibration=[tensors.to_arrays(each) for each in models.calibration(name, batch)] if quantize else None,
    )

"""A model with the arguments to call it on."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch

from torchweld.cli._errors import InputError


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    args: tuple[object, ...]
    kwargs: dict[str, object]
    other_calls: tuple[dict[str, object], ...] = ()  # that a saved model should take too
    is_made_up: bool = False  # the inputs are random, and not the user's

    def run(self, module: torch.nn.Module) -> Any:
        """Calls the model, or an optimized version of it."""
        with torch.no_grad():
            return module(*self.args, **self.kwargs)

    def as_batch(self) -> tuple[object, ...] | dict[str, object]:
        """The inputs as a calibration batch, which holds arguments or keywords but not both."""
        if not (self.args and self.kwargs):
            return self.args or self.kwargs
        leading = list(inspect.signature(self.model.forward).parameters.values())[: len(self.args)]
        if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in leading):
            raise InputError("int8 needs this model's inputs as only arguments or only keywords")
        return {parameter.name: value for parameter, value in zip(leading, self.args)} | self.kwargs

    def describe_inputs(self) -> dict[str, str]:
        named = {f"args[{index}]": value for index, value in enumerate(self.args)} | self.kwargs
        return {name: _describe(value) for name, value in named.items()}


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value) if isinstance(value, int | float | None) else type(value).__name__

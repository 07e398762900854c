"""What a trace and a plan are made for, beside the function itself."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from .. import _torch
from .._capture.symbols import memory_order
from .._ir.graph import Input
from .._training.trainer import Trainer

_needs_gradient = operator.attrgetter("requires_grad")


class Modes(NamedTuple):
    gradients: tuple[bool, ...] | None  # which weights need one, unless gradients are off
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    is_deterministic: bool
    # While they are being trained, weights are read at each call, however they were written.
    trained_weights: tuple[Hashable, ...] | None


class TensorKind(NamedTuple):
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool
    memory_order: tuple[int, ...]


class Kind(NamedTuple):
    """All that a trace is made for, but sizes."""

    modes: Modes
    inputs: tuple[TensorKind | None, ...]  # None for an int

    def texts(self) -> dict[str, str]:
        """For the log."""
        modes = self.modes
        texts = {
            "the gradient mode": "off" if modes.gradients is None else "on",
            "autocast": str(modes.autocast or "off"),
            "the default dtype": str(modes.default_dtype),
            "the use of deterministic algorithms": str(modes.is_deterministic),
            "whether the weights are being trained": str(modes.trained_weights is not None),
        }
        for at, tensor in enumerate(self.inputs):
            if tensor is not None:
                texts[f"the rank of input {at}"] = str(len(tensor.memory_order))
                texts |= {f"the {name} of input {at}": str(value) for name, value in tensor._asdict().items()}
        return texts | {f"the requires_grad of weight {at}": str(each) for at, each in enumerate(modes.gradients or ())}


class Key(NamedTuple):
    """All that a plan is made for."""

    modes: Modes
    threads: int
    geometry: tuple[Hashable, ...]

    def kind(self, inputs: Sequence[Input]) -> Kind:
        return Kind(self.modes, tuple(map(_kind_of, inputs)))


def description_of(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _kind_of(value: Input) -> TensorKind | None:
    if isinstance(value, int):
        return None
    return TensorKind(value.dtype, value.is_cpu, value.requires_grad, memory_order(value))


def key_of(inputs: Sequence[Input], state: Sequence[torch.Tensor], trainer: Trainer) -> Key:
    grad = torch.is_grad_enabled()
    if grad:
        trainer.check_usable()
    modes = (
        tuple(map(_needs_gradient, state)) if grad else None,
        torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        torch.get_default_dtype(),
        _torch.is_deterministic(),
        tuple(map(description_of, state)) if trainer.in_train_mode or (grad and trainer.expected) else None,
    )
    geometry: list[Hashable] = []
    for x in inputs:
        geometry.append(x if isinstance(x, int) else (x.dtype, x.is_cpu, x.requires_grad, x.shape, x.stride()))
    # This runs at every call, and a NamedTuple's own constructor is a Python function.
    return tuple.__new__(Key, (tuple.__new__(Modes, modes), torch.get_num_threads(), tuple(geometry)))

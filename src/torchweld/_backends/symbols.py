"""The sizes and strides of a plan that is made for more than the call in hand."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Node

from .._ir.graph import shape_of
from .._ir.sizes import SizeValues
from .._runtime.symbolic import Recording, examples_of
from .._runtime.views import Shape, dense_strides


class FixedSizes(Exception):
    """A step can be planned only for plain sizes."""


class Assumed(NamedTuple):
    """The geometry with which a plan reads a tensor that it does not make."""

    node: Node
    shape: Shape
    strides: Shape
    free_axes: list[int]  # whose strides are inputs of the recording


class Symbols:
    def __init__(self, example: SizeValues) -> None:
        self.recording = Recording()
        self.sizes = SizeValues({name: self.recording.input(size) for name, size in example.symbols.items()})  # type: ignore[misc]
        self.assumed: list[Assumed] = []

    def assume(self, node: Node, tensor: torch.Tensor) -> Assumed:
        """A tensor that is dense, but for its broadcast axes, is taken to stay so. Other strides may be anything."""
        shape, real = self.sizes.shape(shape_of(node)), tensor.stride()
        is_spread = [size > 1 and not stride for size, stride in zip(tensor.shape, real)]
        order = sorted(range(len(shape)), key=lambda axis: (-real[axis], tensor.shape[axis] == 1))
        dense = dense_strides([1 if spread else size for size, spread in zip(shape, is_spread)], order)
        strides = [0 if spread else stride for stride, spread in zip(dense, is_spread)]
        guessed = examples_of(strides)
        free_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and guessed[axis] != real[axis]]
        for axis in free_axes:
            strides[axis] = self.recording.input(real[axis])  # type: ignore[call-overload]
        self.assumed.append(Assumed(node, shape, tuple(strides), free_axes))
        return self.assumed[-1]

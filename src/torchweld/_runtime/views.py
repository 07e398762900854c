"""Buffers that will exist when a program runs, and strided views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class ShapeMismatch(Exception):
    """Sizes that an operator cannot take. Found while planning, before any kernel could go astray."""


@dataclass(eq=False, slots=True)
class Buffer:
    """Lives in the arena, unless it is a constant or is `external`: a torch tensor of each call."""

    nbytes: int
    constant: torch.Tensor | None = None
    external: bool = False

    @property
    def in_arena(self) -> bool:
        return self.constant is None and not self.external


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the axes from the outermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def new(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> View:
        strides = dense_strides(shape) if strides is None else tuple(strides)
        return View(Buffer(extent(shape, strides) * dtype.itemsize), dtype, tuple(shape), strides)

    @staticmethod
    def of_constant(tensor: torch.Tensor) -> View:
        return View(Buffer(0, constant=tensor), tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def restride(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(size == 1 or mine == theirs for size, mine, theirs in zip(self.shape, self.strides, strides))

    def is_contiguous_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def permute(self, order: Sequence[int]) -> View:
        return self.restride([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def narrow(self, axis: int, start: int, size: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return self.restride(shape, strides, start * self.strides[axis])

    def expand(self, shape: Sequence[int]) -> View:
        """Broadcasts. Every axis of size one gets the stride zero."""
        if any(mine not in (1, size) for mine, size in zip(reversed(self.shape), reversed(shape))):
            raise ShapeMismatch(f"{self.shape} does not broadcast to {tuple(shape)}")
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self.restride(shape, [0] * (len(shape) - len(kept)) + kept)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements in another shape, or None if that takes a copy."""
        sizes, (run_strides,) = merge_axes(self.shape, [self.strides])
        runs = list(zip(sizes, run_strides))
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if size != 1 and left == 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.restride(shape, reversed(strides))


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Drops axes of size one, and joins neighbours that every one of the stride lists walks as a single axis."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(done[-1] == each[axis] * size for done, each in zip(merged, strides)):
            size *= sizes.pop()
            for done in merged:
                done.pop()
        sizes.append(size)
        for done, each in zip(merged, strides):
            done.append(each[axis])
    return sizes, merged

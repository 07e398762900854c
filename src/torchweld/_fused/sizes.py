"""Symbolic sizes, evaluated without sympy: that would take longer than a small model."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

import sympy
import torch
from torch.fx.node import map_aggregate
from torch.utils._sympy.printers import PythonPrinter

from .graph import Size


@functools.lru_cache(maxsize=1 << 16)
def _compiled(expression: sympy.Basic) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")


class SizeValues:
    """The value of every size, given those of the symbols."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self._names = {"math": math, "torch": torch, **symbols}
        self._known: dict[sympy.Basic, Any] = {}

    def __call__(self, size: Size) -> Any:
        if type(size) is int or not isinstance(size, sympy.Basic):
            return size
        value = self._known.get(size)
        if value is None:
            value = self._known[size] = eval(_compiled(size), self._names)
        return value

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self, sizes))

    def within(self, tree: Any) -> Any:
        return map_aggregate(tree, self)

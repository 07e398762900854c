"""Symbolic sizes, evaluated without sympy: that would take longer than a small model."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

import sympy
import torch
from torch.fx.immutable_collections import immutable_list
from torch.fx.node import Node, map_aggregate

from .._torch import PythonPrinter
from .graph import Size

_LEAVES = frozenset({int, bool, float, type(None), Node})


@functools.lru_cache(maxsize=1 << 16)
def _compiled(expression: sympy.Basic) -> CodeType:
    return compile(PythonPrinter().doprint(expression), "<size>", "eval")


@functools.lru_cache(maxsize=1 << 10)
def _compiled_together(conditions: tuple[sympy.Basic, ...]) -> CodeType:
    terms = [f"({PythonPrinter().doprint(condition)})" for condition in conditions]
    return compile(" and ".join(["True", *terms]), "<guard>", "eval")


class SizeValues:
    """The value of every size, given those of the symbols."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols
        self._names = {"math": math, "torch": torch, **symbols}
        self._known: dict[sympy.Basic, Any] = {}

    def __call__(self, size: Size) -> Any:
        if type(size) is int or not isinstance(size, sympy.Basic):
            return size
        value = self._known.get(size)
        if value is None:
            value = self._known[size] = eval(_compiled(size), self._names)
        return value

    def all_hold(self, conditions: Iterable[sympy.Basic]) -> bool:
        return bool(eval(_compiled_together(tuple(conditions)), self._names))

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self, sizes))

    def within(self, tree: Any) -> Any:
        """The tree with its sizes evaluated."""
        kind = type(tree)
        if kind in _LEAVES:
            return tree
        if kind is tuple or kind is list or kind is immutable_list:
            items = [item if type(item) in _LEAVES else self.within(item) for item in tree]
            return tuple(items) if kind is tuple else immutable_list(items)
        return map_aggregate(tree, self) if isinstance(tree, (tuple, list, dict, slice)) else self(tree)

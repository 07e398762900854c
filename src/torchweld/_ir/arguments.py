"""A node's arguments by name: `ConvArgs(node).geometry` reads one, and an assignment changes the node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .._codegen.formats import WeightFormat
from .._codegen.formula import Formula
from .compute import ConvGeometry, PoolGeometry, linear
from .graph import Sizes


@functools.cache
def _parameter(operator: Callable[..., object] | str, name: str) -> tuple[int, object]:
    """Its position and its default."""
    assert callable(operator)
    parameters = inspect.signature(operator).parameters
    return list(parameters).index(name), parameters[name].default


class _Argument:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, view: Arguments, _: type) -> object:
        node = view.node
        position, default = _parameter(node.target, self._name)
        return node.args[position] if position < len(node.args) else node.kwargs.get(self._name, default)

    def __set__(self, view: Arguments, value: Any) -> None:
        node = view.node
        position, _ = _parameter(node.target, self._name)
        if position < len(node.args):
            node.update_arg(position, value)
        else:
            node.update_kwarg(self._name, value)


class Arguments:
    """Each field of a subclass stands for the operator's parameter of that name."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            setattr(cls, name, _Argument(name))

    def replacing(self, **changes: object) -> list[object]:
        """The positional arguments for a new node that differs in these."""
        args: list[object] = list(self.node.args)
        for name, value in changes.items():
            position, _ = _parameter(self.node.target, name)
            args[position] = value
        return args


def tables_of(formula: Formula) -> set[int]:
    """The positions of the operands that are looked up."""
    return {term.detail[0] for term in formula.terms if term.op == "take"}


class MapReduceArgs(Arguments):
    formula: Formula
    operands: Sequence[Node]
    shape: Sizes
    axes: tuple[int, ...]
    collapse: bool


class ContractionArgs(Arguments):
    """Of `linear`, `matmul` or `conv`."""

    x: Node
    weight: Node
    bias: Node | None
    epilogue: Formula
    operands: Sequence[Node]
    zero_point: int  # a matmul has none
    format: WeightFormat | None  # only a linear layer has one
    ends: Node | None  # likewise

    @property
    def has_experts(self) -> bool:
        return self.node.target is linear and self.ends is not None

    def sums_over(self, node: Node) -> bool:
        """Whether the node is read before the epilogue."""
        return node in (self.x, self.weight, self.bias)


class ConvArgs(ContractionArgs):
    geometry: ConvGeometry


class AttentionArgs(Arguments):
    """Of `attention` or `attention_backward`."""

    query: Node
    key: Node
    value: Node
    mask: Node | None
    causal: bool
    queries: Node | None  # only `attention` has these four
    keys: Node | None
    fill: float | None
    bias: Node | None


class PoolArgs(Arguments):
    x: Node
    kind: str
    geometry: PoolGeometry | None


class FilterGradientArgs(Arguments):
    x: Node
    gradient: Node


class PadArgs(Arguments):
    x: Node
    before: Sizes
    after: Sizes
    value: float


class StoredArgs(Arguments):
    """Of any of `stored.STORED`, as far as it has them."""

    values: Node
    factors: Node | None
    dtype: torch.dtype
    format: str
    depth: int
    groups: int
    units: Node
    steps: Node | None
    offsets: Node | None
    limits: tuple[int, ...]


class ViewArgs(Arguments):
    """Of any of `movement.VIEWS`."""

    x: Node


class PermuteArgs(ViewArgs):
    order: tuple[int, ...]

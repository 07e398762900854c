"""The tools with which a rule writes an ATen operator as fused operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import Graph, Node

from ..._codegen.formula import DTYPES, HALF_DTYPES, Formula, operand
from ..._ir import compute, movement
from ..._ir.arguments import PermuteArgs, ViewArgs
from ..._ir.graph import Level, Size, Sizes, Spec, add_node, dtype_of, level_of, plain, shape_of, spec_of

Rule = Callable[..., Node | Sequence[Node | None]]
Axes = int | Sequence[int] | None
PerAxis = Sequence[Size] | int  # one number may stand for every axis
_R = TypeVar("_R", bound=Rule)
RULES: dict[object, Rule] = {}
# These rules take any dtype, and constants too. The others leave constants to torch, which computes them once.
FREE_RULES: set[Rule] = set()
EFFECT_RULES: set[Rule] = set()  # these keep their operator's effect, such as a draw of random numbers


class Declined(Exception):
    """The rule cannot take this node, which then runs in ATen. The message is shown by `explain`."""


def lowers(*ops: object, free: bool = False, effects: bool = False) -> Callable[[_R], _R]:
    """Registers a rule for overloads or whole packets. It takes a Builder, then the operator's own arguments."""

    def register(rule: _R) -> _R:
        assert RULES.keys().isdisjoint(ops), "an operator has two rules"
        RULES.update(dict.fromkeys(ops, rule))
        if free:
            FREE_RULES.add(rule)
        if effects:
            EFFECT_RULES.add(rule)
        return rule

    return register


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_DTYPES else dtype


def broadcast_shape(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    rank = max(map(len, shapes), default=0)
    columns = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes))
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def positive_axes(axes: Axes, x: Node) -> tuple[int, ...]:
    """None and the empty list mean every axis."""
    rank = len(shape_of(x))
    listed = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(sorted(axis % rank for axis in listed)) if rank else ()


def first_spec(specs: Any) -> Any:
    """A backward operator leaves out the results that nobody asked for."""
    return specs if isinstance(specs, Spec) or not specs else next(filter(None, specs), None)


class Builder:
    """Adds the nodes that stand for one captured node. `result` describes what that node gives."""

    def __init__(self, graph: Graph, captured: Node, name: str | None = None, is_captured: bool = False) -> None:
        """`name` is what `explain` calls the new nodes, if not the captured node's operators."""
        self.graph, self.captured, self._origin = graph, captured, captured.meta
        if is_captured:
            self._origin = {**captured.meta, "captured": (captured,)}
        if name is not None:
            self._origin = {**captured.meta, "operators": (name,)}
        self.results: Any = captured.meta["spec"]
        self.result: Spec = first_spec(self.results)

    @property
    def operator(self) -> Any:
        return self.captured.target

    def eager_strides(self) -> Sizes | None:
        """Of the captured node's first argument."""
        return spec_of(self.captured.all_input_nodes[0]).strides

    def is_only_reader(self) -> bool:
        """Whether the captured node's first argument is a product that nothing else reads."""
        source = self.captured.all_input_nodes[0]
        return len(source.users) == 1 and source.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)

    def is_read(self, result: int) -> bool:
        """Whether anything reads this one of the captured node's several results."""
        return any(item.args[1] == result and item.users for item in self.captured.users)

    def add(self, target: Callable[..., object], *args: object, shape: Sequence[Size], dtype: torch.dtype) -> Node:
        return add_node(self.graph, target, args, Spec(tuple(map(plain, shape)), dtype), self._origin)

    def add_result(self, target: Callable[..., object], *args: object) -> Node:
        return self.add(target, *args, shape=self.result.shape, dtype=self.result.dtype)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        shape = tuple(map(plain, shape))
        while x.target is movement.reshape:
            x = ViewArgs(x).x
        return x if shape_of(x) == shape else self.add(movement.reshape, x, shape, shape=shape, dtype=dtype_of(x))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        if x.target is movement.permute:
            x, order = PermuteArgs(x).x, [PermuteArgs(x).order[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        return self.add(movement.permute, x, tuple(order), shape=[shape_of(x)[a] for a in order], dtype=dtype_of(x))

    def expand(self, x: Node, shape: Sequence[Size]) -> Node:
        shape = tuple(map(plain, shape))
        return x if shape_of(x) == shape else self.add(movement.expand, x, shape, shape=shape, dtype=dtype_of(x))

    def narrow(self, x: Node, axis: int, start: Size, size: Size) -> Node:
        shape = (*shape_of(x)[:axis], size, *shape_of(x)[axis + 1 :])
        if shape == shape_of(x):
            return x
        return self.add(movement.narrow, x, axis, plain(start), plain(start + size), 1, shape=shape, dtype=dtype_of(x))

    def scalar(self, value: float | Size, dtype: torch.dtype) -> Node:
        return self.add(movement.filled, value, dtype, shape=(), dtype=dtype)

    def literal(self, tensor: torch.Tensor) -> Node:
        return self.add(movement.literal, tensor, shape=tensor.shape, dtype=tensor.dtype)

    def counting(self, size: Size, trailing: int = 0) -> Node:
        """0, 1, 2, ... along an axis that has `trailing` axes of size one after it."""
        numbers = self.add(torch.ops.aten.arange.default, size, shape=(size,), dtype=torch.int64)
        return self.reshape(numbers, (size, *[1] * trailing))

    def map_reduce(
        self,
        formula: Formula,
        operands: Sequence[Node],
        shape: Sequence[Size],
        axes: Sequence[int] = (),
        collapse: bool = False,
    ) -> Node:
        result = [1 if collapse and axis in axes else size for axis, size in enumerate(shape)]
        args = (formula, list(operands), tuple(map(plain, shape)), tuple(axes), collapse)
        return self.add(compute.map_reduce, *args, shape=result, dtype=formula.dtype)

    def map(
        self,
        function: Callable[..., Formula],
        *inputs: object,
        dtype: torch.dtype | None = None,
        working: torch.dtype | None = None,
        axes: Sequence[int] = (),
        collapse: bool = False,
    ) -> Node:
        """Applies a function of formulas. Tensors reach it in the `working` dtype, and other inputs as they are."""
        dtype = dtype or self.result.dtype
        working = working or working_dtype(dtype)
        operands: list[Node] = []

        def term(value: object) -> object:
            value = self.scalar(value, working) if isinstance(value, sympy.Basic) else value
            if not isinstance(value, Node):
                return value
            if dtype_of(value) not in DTYPES and level_of(value) is not Level.RUNTIME:
                value = self.add(torch.ops.aten.to.dtype, value, working, shape=shape_of(value), dtype=working)
            if value not in operands:
                operands.append(value)
            return operand(operands.index(value), dtype_of(value)).to(working)

        formula = function(*map(term, inputs)).to(dtype)
        return self.map_reduce(
            formula, operands, broadcast_shape([shape_of(node) for node in operands]), axes, collapse
        )

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if dtype_of(x) == dtype else self.map(lambda value: value, x, dtype=dtype, working=dtype)

"""Fake tensors for a call's tensors and ints, and the conditions on sizes under which their trace holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.fx.node import map_aggregate

from .. import _torch
from .._ir.graph import Input, Size, plain
from .._ir.sizes import SizeValues
from .._torch import enable_python_dispatcher, fake_tensor, shape_config
from .errors import TraceFailed
from .upsampling import whole_upsampling

FakeTensor = fake_tensor.FakeTensor
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_TIED = "tied"
_BELOW_TWO = (1, "<="), (2, "<")

Place = tuple[int, int | None]  # an input's position, and the axis if it is a tensor


def expression_of(number: object) -> Size:
    """A symbolic number as sympy."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    if expression.free_symbols:
        return expression
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)](plain(expression))


def as_expressions(tree: Any) -> Any:
    return map_aggregate(tree, expression_of)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory, as operators that keep the layout see them."""
    if tensor.is_contiguous() and 0 not in tensor.shape:
        return _order_of(tuple(tensor.shape), tensor.stride())
    return _order_of(tuple(tensor.shape), torch.empty_like(tensor, device="meta").stride())


@functools.lru_cache(maxsize=256)
def _order_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def empty_in_order(shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * (1 if expression_of(shape[axis]) == 0 else shape[axis])
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def sizes_of(inputs: Sequence[Input]) -> dict[Place, int]:
    sizes: dict[Place, int] = {}
    for position, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            sizes.update({(position, axis): size for axis, size in enumerate(value.shape)})
        else:
            sizes[position, None] = value
    return sizes


class ShapeGuard(NamedTuple):
    symbols: dict[str, Place]
    fixed: dict[Place, int]
    conditions: tuple[sympy.Basic, ...]

    def admit(self, inputs: Sequence[Input]) -> SizeValues | None:
        """The sizes for these inputs, or None if the trace does not hold for them."""
        sizes = sizes_of(inputs)
        if any(sizes[place] != size for place, size in self.fixed.items()):
            return None
        values = SizeValues({name: sizes[place] for name, place in self.symbols.items()})
        try:
            return values if values.all_hold(self.conditions) else None
        except ZeroDivisionError:
            return None

    @staticmethod
    def is_tie(name: str) -> bool:
        """Whether the symbol is there only to be equal to another."""
        return name.startswith(_TIED)

    def keeping_ones(self, inputs: Sequence[Input]) -> ShapeGuard:
        """This guard, but the sizes that are one in these inputs must stay so."""
        sizes = sizes_of(inputs)
        ones = (sympy.Eq(sympy.Symbol(name), 1) for name, place in self.symbols.items() if sizes[place] == 1)
        return self._replace(conditions=tuple(dict.fromkeys((*self.conditions, *ones))))

    def objection(self, inputs: Sequence[Input]) -> str:
        """Why `admit` refuses these inputs."""
        sizes = sizes_of(inputs)
        for place, size in self.fixed.items():
            if sizes[place] != size:
                return f"{_name_of(place)} is {sizes[place]}, and was traced as {size}"
        values = SizeValues({name: sizes[place] for name, place in self.symbols.items()})
        with suppress(ZeroDivisionError):
            for broken in (condition for condition in self.conditions if not values(condition)):
                used = sorted(str(symbol) for symbol in broken.free_symbols)
                legend = (f"{name} = {sizes[self.symbols[name]]} is {_name_of(self.symbols[name])}" for name in used)
                return f"the trace needs {broken}, where {' and '.join(legend)}"
        return "a size is zero"


def _name_of(place: Place) -> str:
    return f"input {place[0]}" if place[1] is None else f"axis {place[1]} of input {place[0]}"


class Symbols:
    def __init__(self, varying: Collection[Place]) -> None:
        self._varying = varying
        self._environment = _torch.shape_environment(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._mode = fake_tensor.FakeTensorMode(shape_env=self._environment, static_shapes=True)
        self._symbols: dict[sympy.Symbol, Place] = {}
        self._fixed: dict[Place, int] = {}
        self._shapes: dict[tuple[int, ...], list[Size]] = {}
        self._ties: dict[Place, sympy.Symbol] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        # Size-oblivious reasoning lets one trace serve a size of one and all others.
        with self._mode, enable_python_dispatcher(), whole_upsampling(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield

    def number(self, value: int, place: Place) -> Any:
        if place not in self._varying or value < 1:
            self._fixed[place] = value
            return value
        source = _torch.dynamo().source.ConstantSource(f"input{place[0]}_{place[1]}")
        symbol = self._environment.create_symbol(value, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        self._environment.constrain_symbol_range(symbol, 1, 1 << 62)  # type: ignore[arg-type]
        self._symbols[symbol] = place
        return self._environment.create_symintnode(symbol, hint=value)

    def input(self, tensor: torch.Tensor, position: int, order: Sequence[int]) -> torch.Tensor:
        places = [(position, axis) for axis in range(tensor.dim())]
        # The layers of a key-value cache grow together, and a symbol for each would make tracing slow.
        may_tie = tensor.dim() == 4 and tensor.numel() > 0 and all(place in self._varying for place in places)
        shape = self._shapes.get(tuple(tensor.shape)) if may_tie else None
        if shape:
            self._ties.update(zip(places, (map(_torch.unsimplified_expression_of, shape))))
        else:
            shape = list(map(self.number, tensor.shape, places))
            self._shapes.update({tuple(tensor.shape): shape} if may_tie else {})
        return empty_in_order(shape, order, tensor.dtype).requires_grad_(tensor.requires_grad)

    def simplifier(self) -> Callable[[Any], Any]:
        """It puts all that the trace has learnt into a tree's sizes, so that equal sizes look equal."""
        # Newer torch guards that a size is one, but does not put that in.
        guards = {guard.expr for guard in self._environment.guards}
        ones = {
            symbol: sympy.S.One
            for symbol in self._symbols
            if not guards.isdisjoint((sympy.Eq(symbol, 1), *(sympy.Rel(symbol, *bound) for bound in _BELOW_TWO)))
        }

        @functools.cache
        def simplest(size: sympy.Basic) -> Size:
            size = self._environment.simplify(size).xreplace(ones)
            return (
                size if size.free_symbols else int(size) if size.is_Integer else float(size) if size.is_Number else size
            )

        return lambda tree: map_aggregate(
            as_expressions(tree), lambda leaf: simplest(leaf) if isinstance(leaf, sympy.Basic) else leaf
        )

    def guard(self) -> ShapeGuard:
        environment = self._environment
        if any(map(environment.is_unbacked_symint, environment.var_to_range)):
            raise TraceFailed("torch has no formula for a size")
        conditions: list[sympy.Basic] = []
        for symbol in self._symbols:
            bounds = environment.var_to_range[symbol]
            conditions += [
                sympy.Ge(symbol, bounds.lower, evaluate=False),
                sympy.Le(symbol, bounds.upper, evaluate=False),
            ]
        conditions += [sympy.Eq(old, new, evaluate=False) for old, new in environment.replacements.items()]
        conditions += [guard.expr for guard in environment.guards]
        conditions += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
        names = {symbol.name: place for symbol, place in self._symbols.items()}
        for place, symbol in self._ties.items():
            twin = sympy.Symbol(f"{_TIED}{place[0]}_{place[1]}")
            names[twin.name] = place
            conditions.append(sympy.Eq(twin, symbol, evaluate=False))
        return ShapeGuard(names, self._fixed, tuple(dict.fromkeys(conditions)))

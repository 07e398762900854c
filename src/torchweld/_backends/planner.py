"""The state of one plan in the making: each node's view, and the steps so far."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._codegen.formula import DTYPES
from .._ir.graph import Level, dtype_of, level_of, shape_of
from .._ir.sizes import SizeValues
from .._kernels.copy import launch_copy
from .._kernels.machine import Machine
from .._kernels.windows import Window
from .._runtime.launch import Launch
from .._runtime.program import TorchCall
from .._runtime.views import Buffer, Shape, View, dense_strides, extent
from .constants import Constants, evaluate
from .symbols import FixedSizes, Symbols


class Export(NamedTuple):
    """How to get a view as a torch tensor from the tensor of its external buffer."""

    buffer: Buffer
    view: View | None

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.view is None:
            return tensor
        return tensor.as_strided(self.view.shape, self.view.strides, tensor.storage_offset() + self.view.offset)


@functools.cache
def precision_name(dtype: torch.dtype) -> str:
    """As `explain` shows it."""
    return str(dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return _is_dense(tuple(shape), tuple(strides))


@functools.lru_cache(maxsize=256)
def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape, order)))


@functools.cache
def _filled(value: int, dtype: torch.dtype, count: int) -> View:
    return View.of_constant(torch.full((count,), value, dtype=dtype, device="cpu"))


def _as_it_is(tensor: torch.Tensor) -> View:
    return View.of_constant(tensor.resolve_neg())


class ByLines(NamedTuple):
    """A step that can make its image a band of lines at a time. The views' axes are (image, line, pixel, channel)."""

    result: View
    reads: list[tuple[View, Window]]  # with the window that goes down the lines
    weight_bytes: int
    launch: Callable[[Machine, int], Launch]  # for bands of at most so many lines


class Evaluator:
    """Computes the nodes that do not depend on the inputs' values, for one set of sizes."""

    def __init__(self, constants: Constants, sizes: SizeValues) -> None:
        self._constants, self._sizes = constants, sizes
        self._values: dict[Node, Any] = {}

    def __call__(self, node: Node) -> Any:
        if level_of(node) is Level.CONSTANT:
            return self._constants.value(node)
        if node not in self._values:
            self._values[node] = evaluate(node, self, self._sizes)
        return self._values[node]


class Planner:
    def __init__(self, machine: Machine, constants: Constants, sizes: SizeValues, symbols: Symbols | None) -> None:
        self.machine, self.constants, self._symbols = machine, constants, symbols
        self.sizes = symbols.sizes if symbols else sizes
        self.values: dict[Node, Any] = {}
        self.steps: list[Launch | TorchCall] = []
        self.by_lines: dict[int, ByLines] = {}  # by the step's place
        self.allocated: dict[Buffer, View] = {}  # external tensors that launches write
        self.precision = ""  # of the node in hand, where an engine has more to say than its dtype
        self.is_repeatable = True  # whether that node's steps follow from its inputs' views and its sizes alone
        self.origins: dict[Buffer, tuple[Node, Hashable, View]] = {}  # of the buffers that were made from a node
        self._tensors: dict[Buffer, View] = {}  # the geometry of each external buffer's tensor
        self.sized: dict[Node, Buffer] = {}  # the values that follow from the sizes, and that steps read
        self.evaluator = Evaluator(constants, sizes)
        self._copies: dict[tuple[View, tuple[int, ...], torch.dtype], View] = {}

    def shape(self, node: Node) -> tuple[int, ...]:
        return self.sizes.shape(shape_of(node))

    def known(self, node: Node) -> Any:
        """The value of a constant, for a step that bakes it in."""
        return self.constants.get(node)

    def view(self, node: Node) -> View:
        if node not in self.values:
            if level_of(node) is Level.CONSTANT:
                self.values[node] = self.packed(node, "view", _as_it_is)
            else:
                tensor = self.evaluator(node).resolve_neg()
                self.sized[node], self.is_repeatable = Buffer(0, tensor), False
                self.values[node] = View(self.sized[node], tensor.dtype, *self.geometry(node, tensor))
        return self.values[node]

    def geometry(self, node: Node, tensor: torch.Tensor) -> tuple[Shape, Shape]:
        """The shape and the strides of a tensor that comes from outside the plan."""
        if self._symbols is None:
            return tuple(tensor.shape), tensor.stride()
        assumed = self._symbols.assume(node, tensor)
        return assumed.shape, assumed.strides

    def packed(self, node: Node, form: Hashable, pack: Callable[[torch.Tensor], View]) -> View:
        """A constant as a kernel reads it. `form` names what `pack` does."""
        view = self.constants.slot(node, form, pack)
        self.origins[view.buffer] = node, form, view
        return view

    def new(self, node: Node, order: Sequence[int] | None = None) -> View:
        """Room in the arena for the node's result."""
        shape = self.shape(node)
        return View.new(dtype_of(node), shape, dense_strides(shape, order))

    @staticmethod
    def filled(value: int, dtype: torch.dtype, count: int) -> View:
        """A constant row of at least `count` equal numbers."""
        return _filled(value, dtype, int(1 << count.bit_length()))

    def external(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> View:
        """A tensor that the caller or a torch call supplies."""
        view = View.new(dtype, shape, strides)
        view.buffer.external, self.is_repeatable = True, False
        self._tensors[view.buffer] = view
        return view

    def copy(self, source: View, strides: Sequence[int], dtype: torch.dtype | None = None) -> View:
        dtype = dtype or source.dtype
        if source.dtype in DTYPES and source.numel:
            target = View.new(dtype, source.shape, strides)
            self.steps += launch_copy(self.machine, source, target)
            return target
        target = self.external(dtype, source.shape, strides)

        def move(like: View, tensor: torch.Tensor) -> list[torch.Tensor]:
            return [torch.empty_strided(like.shape, like.strides, dtype=dtype, device="cpu").copy_(tensor)]

        self.call(move, [source], [target.buffer], sized=(target,))
        return target

    def laid_out(self, source: View, strides: Sequence[int], dtype: torch.dtype | None = None) -> View:
        """The source with these strides. A copy is made once, and only if needed."""
        dtype = dtype or source.dtype
        if dtype == source.dtype and source.has_strides(strides):
            return source.restride(source.shape, strides)
        key, self.is_repeatable = (source, tuple(strides), dtype), False
        if key not in self._copies:
            self._copies[key] = self.copy(source, strides, dtype)
        return self._copies[key]

    def view_if(self, node: Node | None) -> View | None:
        return None if node is None else self.view(node)

    def dense(self, node: Node) -> View:
        """The node's value with no gaps, and its axes in order."""
        view = self.view(node)
        return view if view.has_strides(dense_strides(view.shape)) else self.copy(view, dense_strides(view.shape))

    def as_rows(self, source: View) -> View:
        """The source as a matrix whose rows are contiguous and evenly spaced."""
        shape = math.prod(source.shape[:-1]), source.shape[-1]
        rows = source.reshape(shape) if source.is_contiguous_along(-1) else None
        return rows or self.copy(source, dense_strides(source.shape)).restride(shape, (shape[1], 1))

    def innermost(self, source: View, axis: int, dtype: torch.dtype | None = None) -> View:
        """The source with one axis contiguous."""
        if source.is_contiguous_along(axis) and dtype in (None, source.dtype):
            return source
        return self.laid_out(source, dense_strides(source.shape, axis_last(len(source.shape), axis)), dtype)

    def export(self, view: View) -> Export:
        """Moves the view's buffer out of the arena, so that torch may keep what it is given."""
        buffer, self.is_repeatable = view.buffer, False
        if buffer.constant is not None:
            return Export(buffer, view)
        if buffer.in_arena:
            elements = buffer.nbytes // view.dtype.itemsize
            whole = view if self.fills_buffer(view) else View(buffer, view.dtype, (elements,), (1,))
            buffer.external, self._tensors[buffer], self.allocated[buffer] = True, whole, whole
        return Export(buffer, None if view == self._tensors[buffer] else view)

    @staticmethod
    def fills_buffer(view: View) -> bool:
        size = extent(view.shape, view.strides) * view.dtype.itemsize
        return view.offset == 0 and size == view.buffer.nbytes and is_dense(view.shape, view.strides)

    def call(
        self,
        function: Callable[..., Sequence[object]],
        reads: Sequence[View],
        writes: Sequence[Buffer],
        sized: tuple[object, ...] | None = None,
    ) -> None:
        """Adds a torch call. The function gets `sized`, and then a tensor for each of `reads`.

        With `sized`, it must keep no size of its own, since those arguments are all that changes for other sizes.
        """
        if sized is None:
            self.fix_sizes()
        self.is_repeatable, exports = False, list(map(self.export, reads))

        def step(exports: Sequence[Export], sized: tuple[object, ...], *tensors: torch.Tensor) -> Sequence[Any]:
            return function(*sized, *[export(tensor) for export, tensor in zip(exports, tensors)])

        self.steps.append(TorchCall(step, [export.buffer for export in exports], writes, sized=(exports, sized or ())))

    def fix_sizes(self) -> None:
        """For a step that cannot follow other sizes."""
        if self._symbols:
            raise FixedSizes


def axis_last(rank: int, axis: int) -> list[int]:
    return sorted(range(rank), key=lambda other: other == axis % rank)

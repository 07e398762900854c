"""Records the ATen operators that run on fake tensors, as a graph with no mutation.

A write makes a new value of its tensor's storage, and every other tensor on that storage is read from that value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.fx.node import map_aggregate

from .. import _torch
from .._codegen.formula import DTYPES
from .._integrations import transformers
from .._ir import gradients, movement
from .._ir.graph import Level, Size, Sizes, Spec, add_node, leaves
from .._ir.writes import INDEXED_WRITES
from .._torch import OpOverload, TorchDispatchMode
from . import operators
from .adapters import is_adapted
from .ambient import unfollowed
from .copies import LayoutCopies
from .decompositions import batch_norm_in_training, decompositions
from .errors import NeedsPython, TraceFailed, Uncapturable
from .layouts import CpuLayouts, grouped_product
from .overlap import may_overlap, overlaps_itself
from .slicing import fake_result
from .symbols import NEEDS_VALUES, FakeTensor, as_expressions, expression_of

aten = torch.ops.aten
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.lift)


class Geometry(NamedTuple):
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def known(self) -> Any:
        """For comparing without a guard on the sizes."""
        return as_expressions(self)


@dataclass(eq=False)
class Storage:
    """`value` is what a tensor of the geometry `whole` holds now."""

    value: Node
    whole: Geometry
    owner: int | None = None  # the position of the input or state tensor that this belongs to
    writes: int = 0
    reinterpreted: bool = False  # seen as another dtype too, or by overlapping tensors


def _spec(tensor: object) -> Spec | None:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.stride()) if isinstance(tensor, torch.Tensor) else None


def fills_storage(tensor: torch.Tensor) -> bool:
    shape, strides, offset = Geometry.of(tensor).known()
    axes, step = {stride: size for size, stride in zip(shape, strides) if size != 1}, 1
    while step in axes:
        step *= axes.pop(step)
    whole = expression_of(tensor.untyped_storage().nbytes()) == step * tensor.dtype.itemsize
    return offset == 0 and whole and step == expression_of(tensor.numel())


class Tracer(TorchDispatchMode):
    def __init__(self, adopt: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`adopt` gives the fake tensor for a real tensor that the function reaches by itself."""
        super().__init__()
        self.graph = Graph()
        self.module_path = [""]
        self.paths_of_gradients: dict[int, str] = {}  # by the number of the autograd node
        self.is_random = False
        self.hooks_saved_tensors = False
        self.reason: Uncapturable | None = None
        self.copies = LayoutCopies()
        self._adopt, self._layouts = adopt, CpuLayouts()
        self._storages: dict[torch.UntypedStorage, Storage] = {}
        self._values: dict[int, tuple[torch.Tensor, Node, tuple[Storage, int]]] = {}
        self._names: tuple[str, ...] = ()

    def add_placeholder(self, tensor: torch.Tensor, position: int) -> Node:
        node = self.graph.placeholder(f"tensor{position}")
        node.meta.update(spec=_spec(tensor), position=position, level=Level.RUNTIME, module="", operators=())
        self._bind(tensor, node)
        self.storage_of(tensor).owner = position
        self.copies.note_visible(self.storage_of(tensor))
        return node

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        return self._storages[tensor.untyped_storage()]

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _, _ in self._values.values()]

    def forget_tensors(self) -> None:
        self._values.clear()

    def read(self, tensor: torch.Tensor) -> Node:
        """The node that has the tensor's present value."""
        storage = self.storage_of(tensor)
        self.copies.note_read(storage)
        _, node, version = self._values.get(id(tensor), (None, None, None))
        if node is None or version != (storage, storage.writes):  # assigning to .data swaps the storage
            geometry, node = Geometry.of(tensor), storage.value
            if geometry.known() != storage.whole.known():
                node = self._add(movement.restride, (node, storage.whole.strides, *geometry), tensor)
            self._bind(tensor, node)
        return node

    def hand_over(
        self, tensor: torch.Tensor, wholes: dict[Hashable, tuple[Node, Sizes | None]]
    ) -> tuple[int, Geometry | None]:
        """Adds the tensor's storage to `wholes`, as a node and strides. Gives its place there and the view of it."""
        storage, geometry = self.storage_of(tensor), Geometry.of(tensor)
        self.copies.note_visible(storage)
        key: Hashable = storage
        value, whole = storage.value, storage.whole
        if storage.reinterpreted:
            key, value, whole = id(tensor), self.read(tensor), geometry
        wholes.setdefault(key, (value, whole.strides))
        return list(wholes).index(key), None if geometry.known() == whole.known() else geometry

    def pause(self, handed: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Gives fake tensors for the results' gradients."""
        fakes = [torch.empty_like(result) for result in results]
        wholes: dict[Hashable, tuple[Node, Sizes | None]] = {}
        views = [self.hand_over(tensor, wholes) for tensor in handed]
        arguments = [node for node, _ in wholes.values()], [strides for _, strides in wholes.values()], views
        node = self._add(gradients.pause, arguments, fakes)
        node.meta.update(has_effect=True, level=Level.RUNTIME)
        for index, fake in enumerate(fakes):
            del self._storages[fake.untyped_storage()]
            self._bind(fake, self._add(operator.getitem, (node, index), fake))
        return fakes

    def _bind(self, tensor: torch.Tensor, node: Node) -> None:
        storage = self._storages.setdefault(tensor.untyped_storage(), Storage(node, Geometry.of(tensor)))
        self._values[id(tensor)] = tensor, node, (storage, storage.writes)

    def _add(self, target: Any, args: Sequence[Any], result: Any, kwargs: Any = None) -> Node:
        spec = [_spec(item) for item in result] if isinstance(result, (tuple, list)) else _spec(result)
        origin = {"module": self.module_path[-1], "operators": self._names[:1]}
        return add_node(self.graph, target, as_expressions(args), spec, origin, as_expressions(kwargs))

    def __torch_dispatch__(self, func: object, types: object, args: object = (), kwargs: object = None) -> Any:
        self.paths_of_gradients.setdefault(_torch.next_sequence_number() - 1, self.module_path[-1])
        self.hooks_saved_tensors |= _torch.saved_tensors_have_hooks()
        try:
            with unfollowed():
                return self._dispatch(func, args, kwargs)
        except NEEDS_VALUES as error:
            self.reason = Uncapturable(f"the model's path or shapes depend on its tensors' values ({error.func})")
            raise
        except TraceFailed:
            raise
        except Uncapturable as error:
            self.reason = type(error)(str(error))
            raise

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs or {})
        if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            result = func(*args)
            self._bind(result, self._add(movement.literal, args, result))
            return result
        args, kwargs = map_aggregate((args, kwargs or {}), self._as_fake)  # type: ignore[misc]
        with self:
            composite = func.decompose(*args, **kwargs)
        if composite is not NotImplemented:
            return composite
        outer, self._names = self._names, (*self._names, operators.name_of(func).strip("_"))
        try:
            return self._trace(func, args, kwargs)
        finally:
            self._names = outer

    def _as_fake(self, value: object) -> Any:
        if isinstance(value, torch.device) and is_adapted(value):
            return torch.device("cpu")
        return self._adopt(value) if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor) else value

    def _trace(self, func: Any, args: Any, kwargs: Any) -> Any:
        arguments = operators.bound_arguments(func, args, kwargs)
        if operators.writes_in_secret(func, arguments):
            if func not in (aten.native_batch_norm.default, aten._native_batch_norm_legit.default):
                raise Uncapturable(f"{func} updates running statistics")
            with self:
                return batch_norm_in_training(*args)
        if operators.is_mutable(func):
            return self._trace_write(func, args, kwargs)
        if func is aten.convolution.default and arguments["transposed"] and args[0].shape[1] != args[1].shape[0]:
            raise TraceFailed("the channels of input and weight differ")  # asking also tells the trace that they agree
        is_ragged = func is aten._grouped_mm.default and (args[0].dim(), args[1].dim()) == (2, 3)
        result = grouped_product(*args) if is_ragged else fake_result(func, args, kwargs)
        random = operators.is_random(func, arguments)
        if func.overloadpacket is aten.squeeze and result.dim() != _squeezed_rank(*args):
            raise TraceFailed("squeeze keeps an axis of one, since its size is symbolic")
        result = result if random or result is None else self._layouts.relaid(func, args, kwargs, result)
        if not func.is_view and func.overloadpacket not in _UNDECLARED_VIEWS and self._is_on_known_storage(result):
            result = torch.empty_like(result)  # a decomposition found that a view would do, but the kernel copies
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
        if any(tensor.device.type != "cpu" or tensor.layout != torch.strided for tensor in tensors):
            raise Uncapturable(f"{func} makes a tensor that is not a dense CPU tensor")
        if not tensors and result is not None:
            if not operators.is_known(func):
                raise Uncapturable(f"{func} returns a Python value")
            return result

        if func.is_view and (func.overloadpacket not in operators.LOGICAL_VIEWS or func is aten.view.dtype):
            storage = self.storage_of(args[0])
            if func.overloadpacket is aten.as_strided and storage.owner is not None:
                raise Uncapturable("as_strided reads the memory around an input")
            if all(t.dtype == args[0].dtype and not t.is_conj() and not t.is_neg() for t in tensors):
                if not storage.reinterpreted:
                    return result  # `read` rebuilds it from its strides
            else:
                storage.reinterpreted = True
        decomposition = decompositions().get(func)
        if decomposition and all(tensor.dtype in DTYPES and tensor.dtype != torch.uint8 for tensor in tensors):
            with self:
                parts = decomposition(*args, **kwargs)
            if parts is not NotImplemented:
                for tensor, part in zip(leaves(result), leaves(parts)):
                    if tensor is not None and part is not None:
                        self._bind(tensor, self.read(part))
                return result
        self._record(transformers.in_aten(func), args, kwargs, result, random)
        if _changes_only_layout(func, args, kwargs, result):
            self.copies.note_copy(args[0], self.storage_of(args[0]), self.storage_of(result))
        elif func is aten._unsafe_view.default:
            self.copies.note_reshape(self.storage_of(result), tuple(result.shape))
        return result

    def _is_on_known_storage(self, result: Any) -> bool:
        is_dense = isinstance(result, torch.Tensor) and result.layout == torch.strided
        return is_dense and result.untyped_storage() in self._storages

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any, random: bool) -> None:
        if isinstance(kwargs.get("generator"), torch.Generator):
            raise Uncapturable(f"{func} draws from a generator of its own")
        args, kwargs = map_aggregate((args, kwargs), lambda a: self.read(a) if isinstance(a, torch.Tensor) else a)  # type: ignore[misc]
        node = self._add(func, args, result, kwargs)
        node.meta["has_effect"] = random or not operators.is_known(func)
        self.is_random |= random
        if isinstance(result, torch.Tensor):
            self._bind(result, node)
        for index, item in enumerate(result if isinstance(result, (tuple, list)) else ()):
            if isinstance(item, torch.Tensor):
                self._bind(item, self._add(operator.getitem, (node, index), item))

    def _trace_write(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        twin, target = operators.functional_twin(func), kwargs.get("out", args[0] if args else None)
        if twin is None or not isinstance(target, torch.Tensor) or func.overloadpacket in (aten.resize_, aten.set_):
            raise Uncapturable(f"{func} changes its arguments")
        storage, before = self.storage_of(target), Geometry.of(target)
        if torch.Tag.inplace_view not in func.tags and _meets_operands(target, leaves(args, kwargs)):
            raise NeedsPython(f"{func} writes to memory that overlaps itself or an operand")
        # An indexed write reads its region and stores it in the same terms, so that a pass can join the two.
        is_indexed = twin.overloadpacket in INDEXED_WRITES and not storage.reinterpreted
        if is_indexed:
            self._values.pop(id(target), None)
        with self:
            options = {name: item for name, item in kwargs.items() if name != "out"}
            if func is aten.bernoulli_.float:  # it draws in the order of memory, and its twin in that of the axes
                order = sorted(range(target.dim()), key=lambda axis: -optimization_hint(target.stride()[axis]))
                chance = args[1] if len(args) > 1 else 0.5  # the twin has no default
                value = twin(target.permute(order), chance, **options).movedim(tuple(range(len(order))), order)
            else:
                value = twin(*args, **options)
            value = value.to(target.dtype)
        node = self.read(value)
        result = func(*args, **kwargs)
        geometry = Geometry.of(target)
        # Later draws go by the target's order in memory, which the twin's result need not have.
        is_alike = torch.Tag.inplace_view in func.tags or Geometry.of(value).known()[1] == geometry.known()[1]
        as_target = node if is_alike else self._add(aten.alias.default, (node,), target)
        if torch.Tag.inplace_view in func.tags:
            if storage.owner is not None and geometry.known() != before.known():
                raise Uncapturable(f"{func} may change the shape of an input")
        elif storage.reinterpreted or geometry.known() != before.known():
            raise Uncapturable(f"{func} resizes its result, or writes to memory that is also read in another way")
        elif fills_storage(target) and not (is_indexed and storage.owner is not None):
            storage.value, storage.whole, storage.writes = as_target, geometry, storage.writes + 1
        else:
            spec = Spec(storage.whole.shape, target.dtype, storage.whole.strides)
            arguments = (storage.value, storage.whole.strides, node, geometry.strides, geometry.offset)
            storage.value = add_node(self.graph, movement.overwrite, as_expressions(arguments), spec, node.meta)
            storage.writes += 1
        if torch.Tag.inplace_view not in func.tags:
            self.copies.note_write(storage)
        self._bind(target, as_target)
        return result


def _meets_operands(target: torch.Tensor, operands: Sequence[object]) -> bool:
    memory, geometry = target.untyped_storage(), Geometry.of(target).known()
    sharing = [each for each in operands if torch.is_tensor(each) and each.untyped_storage() is memory]
    if any(Geometry.of(each).known() != geometry and may_overlap(target, each) for each in sharing):
        return True
    return not fills_storage(target) and overlaps_itself(target) and bool(target.numel() > 0)


def _changes_only_layout(func: OpOverload, args: Any, kwargs: Any, result: Any) -> bool:
    asks_for_layout = kwargs.get("memory_format") not in (None, torch.preserve_format)
    return func in (aten.clone.default, aten._to_copy.default) and asks_for_layout and result.dtype == args[0].dtype


def _squeezed_rank(tensor: torch.Tensor, axes: int | Sequence[int] | None = None) -> int:
    """Size-oblivious tracing would keep an axis that may be one. Asking records the answer as a guard."""
    chosen = range(tensor.dim()) if axes is None else leaves(axes)[: tensor.dim()]
    return tensor.dim() - sum(bool(tensor.shape[axis] == 1) for axis in chosen)

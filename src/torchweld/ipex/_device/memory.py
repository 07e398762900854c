"""What stands behind a device storage: plain host memory, and perhaps the same values as the kernels keep them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from ... import _torch
from .operators import Kernel, Operator

NAME = "dpcpp"
CPU = torch.device("cpu")
BYTE_ZERO = 128

_storage_at: Any = _torch.storage_at
_new_device_tensor = _torch.create_empty_tensor
_on_cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)


def with_cpu_kernel(op: Operator) -> Kernel:
    """The CPU's kernel, to run on device tensors as they are. That suits operators that touch no values."""
    return functools.partial(_torch.redispatch_of(op), _on_cpu)


set_geometry = with_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


@functools.cache
def device() -> torch.device:
    return torch.device(NAME, 0)


def is_ours(place: torch.device) -> bool:
    """Whether this is the device. Another index of its type is an error."""
    if place.type == NAME and place.index:
        raise RuntimeError(f"there is no device {place}: the only one is {NAME}:0")
    return place.type == NAME


class InternalBuffer(NamedTuple):
    """Values in the kernels' layout and precision."""

    tensor: Tensor
    scale: float | None = None  # of int8, which is stored as real * scale + zero_point
    zero_point: int = BYTE_ZERO

    @staticmethod
    def quantized(real: Tensor, scale: float, unsigned: bool = False) -> InternalBuffer:
        """An `unsigned` scale spreads 0 to 255 over the range. Negative values need a sign, which costs one bit."""
        if unsigned and real.min() < 0:
            scale, unsigned = scale / 2, False
        zero_point = 0 if unsigned else BYTE_ZERO
        levels = (real * scale).add_(zero_point).round_().clamp_(0, 255)
        return InternalBuffer(levels.to(torch.uint8), scale, zero_point)

    def real(self) -> Tensor:
        values = self.tensor.float()
        return values if self.scale is None else values.sub_(self.zero_point).div_(self.scale)


class Promise(Protocol):
    """fp32 values that are computed when they are needed."""

    lock: threading.RLock

    def compute(self) -> Tensor: ...


waiting: set[weakref.ref[Memory]] = set()  # those with a promise


def materialize_all() -> None:
    """Comes before every write, since a promise of any thread may read what is about to change."""
    for reference in waiting.copy():
        if memory := reference():
            memory.materialize()


class Memory:
    """All aliases of a device tensor have one Memory. A tensor with an internal buffer always reports float32."""

    reorders = 0  # how often any internal buffer has been turned plain
    # Most memories keep most of these defaults, and every operator makes one.
    is_plain = True  # the host memory is up to date
    is_internal = False  # there is an internal buffer, or a promise of one
    is_exposed = False  # the user has its address, and may write there unseen
    was_packed = False  # as a weight, at any time
    deferred: Promise | None = None
    reported_strides: tuple[int, ...] = ()  # with which its values belong in the host memory
    described: tuple[Sequence[int], Sequence[int]] | None = None  # the result that made it, under auto-dnnl
    alias: tuple[Any, Tensor] | None = None  # a geometry, and a CPU tensor with it that only kernels see
    _buffer: InternalBuffer | None = None

    def __init__(self, host: UntypedStorage) -> None:
        self.host = host
        self.derived: dict[Hashable, Any] = {}  # packed weights, until the next write

    @property
    def buffer(self) -> InternalBuffer | None:
        if self.deferred:
            self.materialize()
        return self._buffer

    def stamp(self) -> object:
        """The same object until the next write."""
        return self.derived.get("stamp") or self.derived.setdefault("stamp", object())

    def plain(self) -> UntypedStorage:
        if not self.is_plain and (buffer := self.buffer):
            target = torch.empty(0, dtype=torch.float32, device=CPU)
            target.set_(self.host, 0, buffer.tensor.shape, self.reported_strides)
            target.copy_(buffer.tensor if buffer.scale is None else buffer.real())
            self.is_plain = True
            Memory.reorders += 1
        return self.host

    def before_write(self) -> UntypedStorage:
        if waiting:
            materialize_all()
        if buffer := self._buffer:
            self.plain()
            self.described = buffer.tensor.shape, self.reported_strides
            self._buffer, self.is_internal = None, False
        self.derived = {}
        return self.host

    def store(self, buffer: InternalBuffer, reported_strides: tuple[int, ...]) -> None:
        """Unless the memory is new, this is a write: `materialize_all` comes first."""
        values = buffer.tensor
        self._buffer, self.reported_strides, self.derived = buffer, reported_strides, {}
        self.is_internal, self.is_plain, self.described = True, False, (values.shape, values.stride())

    def defer(self, promise: Promise, reported_strides: tuple[int, ...]) -> None:
        """For a new memory, or under the lock of the promise that this one replaces."""
        self.deferred, self.reported_strides = promise, reported_strides
        self.is_internal, self.is_plain, self.derived = True, False, {}
        waiting.add(weakref.ref(self, waiting.discard))

    def materialize(self) -> None:
        if promise := self.deferred:
            with promise.lock, _torch.DisableTorchDispatch():  # the reader's modes are not the operator's
                if self.deferred:  # another thread may have materialized it meanwhile, or extended it
                    self.store(InternalBuffer(self.deferred.compute()), self.reported_strides)
                    self.deferred = None
                    waiting.discard(weakref.ref(self))


def memory_of_storage(storage: UntypedStorage) -> Memory:
    try:
        return storage._memory  # type: ignore[attr-defined]
    except AttributeError:  # made in C++, over memory that another tensor owns
        return Memory(_storage_at(storage.data_ptr(), CPU, storage.nbytes()))


def memory_of(tensor: Tensor) -> Memory:
    return memory_of_storage(tensor.untyped_storage())


def owned_memory(value: Any) -> Memory | None:
    """The memory of a dense device tensor, if the device sees every write to it."""
    is_dense = isinstance(value, Tensor) and not value.is_cpu and value.layout is torch.strided
    memory = getattr(value.untyped_storage(), "_memory", None) if is_dense else None
    return None if memory is None or memory.is_exposed else memory


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage = _storage_at(host.data_ptr(), device(), host.nbytes())
    storage._memory = Memory(host)  # type: ignore[attr-defined]
    return storage


def _point_at(storage: UntypedStorage, address: int, size: int) -> None:
    """The old size or the new must be zero."""
    _torch.swap_memory(storage, _storage_at(address, device(), size))


def follow_host(storage: UntypedStorage, host: UntypedStorage) -> None:
    """Points a device storage, and so all its tensors, at host memory that has moved or grown."""
    _point_at(storage, 0, 0)
    _point_at(storage, host.data_ptr(), host.nbytes())
    storage._memory = memory = memory_of_storage(storage)  # type: ignore[attr-defined]
    memory.host, memory.alias = host, None


def _copy_lazy_signs(source: Tensor, target: Tensor) -> None:
    _torch.set_conj(target, source.is_conj())
    _torch.set_neg(target, source.is_neg())


def on_host(tensor: Tensor, writes: bool = False) -> Tensor:
    """A CPU tensor over the same plain memory. A CPU tensor is itself."""
    if tensor.is_cpu:
        return tensor
    memory = memory_of(tensor)
    host = memory.before_write() if writes else memory.plain()
    offset, shape, strides = tensor.storage_offset(), tensor.shape, tensor.stride()
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(host, offset, shape, strides)
    if tensor.is_conj() or tensor.is_neg():
        _copy_lazy_signs(tensor, alias)
    return alias


def borrowed(tensor: Tensor) -> Tensor:
    """Like `on_host`, but the same tensor from call to call: leave its geometry alone, and do not keep it."""
    if tensor.is_cpu:
        return tensor
    memory = memory_of_storage(tensor.untyped_storage())
    geometry = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    known = memory.alias
    if known is None or known[0] != geometry or not memory.is_plain:
        if tensor.is_meta:
            raise RuntimeError(f"a meta tensor has no values to combine with a {NAME} tensor")
        memory.alias = known = geometry, on_host(tensor)
    return known[1]


def on_device(tensor: Tensor, is_dil: bool = False, is_private: bool = False) -> Tensor:
    """A device tensor that takes over a CPU tensor's memory. One that nobody else has is kept for `borrowed`."""
    host, dtype, offset = tensor.untyped_storage(), tensor.dtype, tensor.storage_offset()
    shape, strides, is_conj, is_neg = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    result = _new_device_tensor(shape, dtype)
    storage = result.untyped_storage()
    _point_at(storage, host.data_ptr(), host.nbytes())
    storage._memory = memory = Memory(host)  # type: ignore[attr-defined]
    if offset or result.stride() != strides:
        set_geometry(result, storage, offset, shape, strides)
    if is_conj or is_neg:
        _copy_lazy_signs(tensor, result)
    if is_dil:
        memory.described = shape, strides
    if is_private:
        memory.alias = (dtype, offset, shape, strides, is_conj, is_neg), tensor
    return result


def adopted(result: Tensor, is_dil: bool = False) -> Tensor:
    """`on_device` for a result that an operator has just allocated, and that nobody else has."""
    host, dtype, shape, strides = result.untyped_storage(), result.dtype, result.shape, result.stride()
    tensor = _new_device_tensor(shape, dtype)
    storage: Any = tensor.untyped_storage()
    _torch.swap_memory(storage, _storage_at(host.data_ptr(), device(), host.nbytes()))
    storage._memory = memory = Memory(host)
    if tensor.stride() != strides:
        set_geometry(tensor, storage, 0, shape, strides)
    memory.alias = (dtype, 0, shape, strides, False, False), result
    if is_dil:
        memory.described = shape, strides
    return tensor


def _same_places(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second))


def from_buffer(buffer: InternalBuffer, strides: tuple[int, ...]) -> Tensor:
    """A device tensor that reports these strides. Its plain memory stays untouched until something needs it."""
    tensor = buffer.tensor
    if tensor.dtype == torch.float32 and _same_places(tensor.shape, tensor.stride(), strides):
        return on_device(tensor.as_strided(tensor.shape, strides), is_dil=True)
    result = on_device(torch.empty_strided(tensor.shape, strides, dtype=torch.float32, device=CPU))
    memory_of(result).store(buffer, strides)
    return result


def buffer_of(tensor: Tensor) -> InternalBuffer | None:
    """The tensor's own values in its memory's internal buffer, if they can be had from there without a reorder."""
    memory = None if tensor.is_cpu else memory_of(tensor)
    if memory is None or memory.buffer is None or tensor.dtype != torch.float32 or tensor.is_neg():
        return None
    whole, strides, offset = memory.buffer.tensor, tensor.stride(), tensor.storage_offset()
    if tensor.shape == whole.shape and offset == 0 and _same_places(whole.shape, strides, memory.reported_strides):
        return memory.buffer
    if _same_places(whole.shape, whole.stride(), memory.reported_strides):
        return memory.buffer._replace(tensor=whole.as_strided(tensor.shape, strides, whole.storage_offset() + offset))
    return None


def stored(tensor: Tensor) -> InternalBuffer:
    """The tensor's values, in whatever form is at hand."""
    return buffer_of(tensor) or InternalBuffer(on_host(tensor))


def in_any_layout(tensor: Tensor) -> Tensor:
    """The tensor's values on the host, without a reorder if that can be helped."""
    buffer = buffer_of(tensor)
    return buffer.real() if buffer else borrowed(tensor)

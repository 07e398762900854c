"""A quick way to know that dicts and tensors are untouched: reading the counters that Python and torch keep in them.

The last call has pushed a model's thousands of objects out of the cache, so even Dynamo's guard manager takes six
times as long to ask them. A dict's counter is read where CPython's header declares it, and a tensor's words are found
by trial on tensors of our own. Both are tested first. Where a test fails, Dynamo and torch are asked instead.
"""

from __future__ import annotations

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import _torch
from ..._runtime.tripwire import Tripwire, word_at

# Less than the size of each kind of C++ object.
_TENSOR_BYTES, _STORAGE_BYTES, _VERSION_BYTES = 176, 56, 24
_INLINE_AXES = 5  # a tensor with more keeps its sizes and strides elsewhere


def _only(offsets: Sequence[int]) -> int:
    if len(offsets) != 1:
        raise LookupError
    return offsets[0]


def _words(address: int, nbytes: int) -> list[int]:
    return [word_at(address + offset) for offset in range(0, nbytes, 8)]


def _offset_of(value: int, address: int, nbytes: int) -> int:
    return _only([8 * at for at, word in enumerate(_words(address, nbytes)) if word == value])


def _offset_changed_by(change: Callable[[], object], address: int, nbytes: int) -> int:
    before = _words(address, nbytes)
    change()
    return _only([8 * at for at, word in enumerate(_words(address, nbytes)) if word != before[at]])


def _trips(addresses: Sequence[int], change: Callable[[], object]) -> bool:
    before = list(map(word_at, addresses))
    change()
    return any(word_at(address) != word for address, word in zip(addresses, before))


class _DictHead(ctypes.Structure):
    """`PyDictObject` in Include/cpython/dictobject.h, as PEP 509 left it. Its first two fields are every object's."""

    _fields_ = (
        ("ob_refcnt", ctypes.c_ssize_t),
        ("ob_type", ctypes.c_void_p),
        ("ma_used", ctypes.c_ssize_t),
        ("ma_version_tag", ctypes.c_uint64),
    )


class _Holder:
    value = 0

    def count(self) -> None:
        self.value += 1


def _counts_every_change(version_of: Callable[[dict[str, int]], int]) -> bool:
    holder, ordered = _Holder(), OrderedDict(key=0)
    # Often enough for the interpreter to specialise the store.
    changes = [(vars(holder), holder.count)] * 200
    changes += [(ordered, lambda: ordered.update(key=1)), (ordered, lambda: ordered.update(other=1))]
    for items, change in (*changes, (ordered, lambda: ordered.pop("other"))):
        before = version_of(items)
        change()
        if version_of(items) == before:
            return False
    return True


@functools.cache
def has_dict_versions() -> bool:
    return _has_version_tags() or _counts_every_change(_torch.dict_version)


@functools.cache
def _has_version_tags() -> bool:
    """Python 3.14 has none."""
    return _counts_every_change(lambda items: _DictHead.from_address(id(items)).ma_version_tag)


class _AskedVersions:
    """As a Tripwire on objects, by way of Dynamo."""

    def __init__(self, dicts: Sequence[dict[Any, Any]], instances: Sequence[object]) -> None:
        self._dicts, self._instances = dicts, instances
        self._seen = self._read()

    def _read(self) -> list[object]:
        return [*map(_torch.dict_version, self._dicts), *map(type, self._instances)]

    def is_intact(self) -> bool:
        return self._read() == self._seen

    def changed(self, count: int) -> list[int]:
        return [at for at, (now, seen) in enumerate(zip(self._read()[:count], self._seen)) if now != seen]


def on_objects(dicts: Sequence[dict[Any, Any]], instances: Sequence[object]) -> Tripwire | _AskedVersions:
    """Trips when a dict's version changes, or an instance's class. The caller keeps them alive."""
    if not _has_version_tags():
        return _AskedVersions(dicts, instances)
    versions = [id(each) + _DictHead.ma_version_tag.offset for each in dicts]
    return Tripwire(versions + [id(each) + _DictHead.ob_type.offset for each in instances])


class _TensorLayout(NamedTuple):
    implementation: int  # in the Python object
    storage: int  # these in the implementation
    counter: int
    rank: int
    sizes: int
    strides: int
    storage_offset: int
    dtype: int
    data: int  # these two in the storage
    context: int  # which a copy-on-write mark replaces
    version: int  # in the counter

    def addresses(self, tensor: torch.Tensor) -> list[int]:
        """Each pointer comes before the words that it leads to."""
        implementation = _torch.native_address_of(tensor)
        storage, counter = word_at(implementation + self.storage), word_at(implementation + self.counter)
        axes = [start + 8 * axis for start in (self.sizes, self.strides) for axis in range(tensor.dim())]
        own = (self.storage, self.counter, self.rank, *axes, self.storage_offset, self.dtype)
        found = [id(tensor) + self.implementation, *(implementation + offset for offset in own)]
        found += [storage + self.data, storage + self.context]
        return [*found, counter + self.version] if counter else found


def _find_layout(tensor: torch.Tensor) -> _TensorLayout:
    # These share the storage. Only the first shares the version counter too.
    twin, stranger, storage = tensor.detach(), tensor.data, tensor.untyped_storage()
    words = zip(*(_words(_torch.native_address_of(each), _TENSOR_BYTES) for each in (tensor, twin, stranger)))
    counter = _only(
        [8 * at for at, (a, b, c) in enumerate(words) if a == b != c and min(a, c) > 1 << 16 and not (a | c) % 8]
    )
    data, context = (
        8 * at
        for at, word in enumerate(_words(_torch.native_address_of(storage), _STORAGE_BYTES))
        if word == storage.data_ptr()
    )
    numbers = tensor.dim(), tensor.shape[0], tensor.stride(0), tensor.storage_offset()
    rank, sizes, strides, offset = (
        _offset_of(int(number), _torch.native_address_of(tensor), _TENSOR_BYTES) for number in numbers
    )
    as_integers = stranger.view(torch.int32)
    return _TensorLayout(
        implementation=_offset_of(_torch.native_address_of(tensor), id(tensor), torch.Tensor.__basicsize__),
        storage=_offset_of(_torch.native_address_of(storage), _torch.native_address_of(tensor), _TENSOR_BYTES),
        counter=counter,
        rank=rank,
        sizes=sizes,
        strides=strides,
        storage_offset=offset,
        dtype=_offset_changed_by(
            lambda: setattr(stranger, "data", as_integers), _torch.native_address_of(stranger), _TENSOR_BYTES
        ),
        data=data,
        context=context,
        version=_offset_changed_by(tensor.neg_, word_at(_torch.native_address_of(tensor) + counter), _VERSION_BYTES),
    )


@functools.cache
def _tensor_layout() -> _TensorLayout | None:
    with torch.inference_mode(False), torch.no_grad():
        tensor = torch.zeros(1000, device="cpu").as_strided((11, 9, 5), (55, 6, 1), 77).data
        try:
            layout = _find_layout(tensor)
        except (LookupError, ValueError):
            return None
        changes = (
            tensor.detach().neg_,
            lambda: setattr(tensor, "data", tensor[1:]),
            lambda: setattr(tensor, "data", tensor.mT),
            lambda: tensor.untyped_storage().resize_(1 << 20),
            lambda: _torch.lazy_clone(tensor),
            tensor.data.neg_,
        )
        return layout if all(_trips(layout.addresses(tensor), change) for change in changes) else None


def on_tensors(tensors: Sequence[torch.Tensor]) -> Tripwire | None:
    """Trips when a tensor's version, address, geometry or mark changes. It may be asked only while the tensors live."""
    layout = _tensor_layout()
    if layout is None or any(tensor.dim() > _INLINE_AXES for tensor in tensors):
        return None
    return Tripwire([address for tensor in tensors for address in layout.addresses(tensor)])

"""Follows the bytes of one storage, whoever writes to them. torch's version counter misses `.data` and NumPy.

A storage is watched in the cheapest way that misses nothing:

- A small one is compared with a copy, and so are the ends of a large one, which share their pages with other data.
- The kernel tells whether its whole pages were written, if it can protect them or they are clean pages of a file.
- Failing that, a parameter gets torch's copy-on-write mark, which any request for a writable pointer removes.
- Any other, such as shared memory, is checksummed at every call.
"""

from __future__ import annotations

import ctypes
import enum
import os
import weakref
from collections.abc import Hashable

import torch
import xxhash

from ..._runtime import pages
from ..._runtime.pages import PAGE, Mapping, Mappings, Scanner, Watched

_SMALL = 4 * PAGE


class Method(enum.Enum):
    COPY = enum.auto()
    PAGES = enum.auto()
    MARK = enum.auto()
    CHECKSUM = enum.auto()


def address_of_storage(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, it leaves a mark in place."""
    return tensor.const_data_ptr() - tensor.storage_offset() * tensor.itemsize  # type: ignore[attr-defined]


def file_state(path: str) -> Hashable:
    """The clean pages of a private mapping follow their file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class Contents:
    """What is known of a storage's bytes. All captures that use the storage share it."""

    def __init__(self, memory: range, mapping: Mapping | None) -> None:
        self.memory, self._mapping = memory, mapping
        self.method = Method.CHECKSUM
        self.checksum: int | None = None
        self.copies: list[tuple[int, bytes]] = []  # by address
        self.watched: Watched | None = None
        self.path = mapping.path if mapping and not mapping.is_shared else ""
        self.file_state: Hashable = None

    def _checksum_now(self) -> int:
        return xxhash.xxh3_128_intdigest((ctypes.c_char * len(self.memory)).from_address(self.memory.start))  # type: ignore[arg-type]

    def has_its_checksum(self) -> bool:
        return self._checksum_now() == self.checksum

    def looks_unwritten(self, tensor: torch.Tensor) -> bool:
        """By all but the watched pages, which are scanned for many storages at once."""
        if self.method is Method.CHECKSUM:
            return False
        if self.method is Method.MARK:
            return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
        if self.path and file_state(self.path) != self.file_state:
            return False
        return all(ctypes.string_at(address, len(copy)) == copy for address, copy in self.copies)

    def renew(self, tensor: torch.Tensor) -> None:
        """Begins to watch, and only then reads, so that no write falls between the two."""
        start, stop = self.memory.start, self.memory.stop
        self.file_state = file_state(self.path) if self.path else None
        self.watched = self._watch_pages() if len(self.memory) > _SMALL else None
        runs: list[tuple[int, int]] = []
        if self.watched:
            self.method = Method.PAGES
            runs = [(start, self.watched.pages.start * PAGE), (self.watched.pages.stop * PAGE, stop)]
        elif len(self.memory) <= _SMALL:
            self.method, runs = Method.COPY, [(start, stop)]
        else:
            self.method = Method.MARK if _mark(tensor) else Method.CHECKSUM
        self.copies = [(first, ctypes.string_at(first, last - first)) for first, last in runs if last > first]
        self.checksum = self._checksum_now()

    def _watch_pages(self) -> Watched | None:
        if self._mapping is None or self._mapping.is_shared:
            return None
        whole = range(-(-self.memory.start // PAGE), self.memory.stop // PAGE)
        # Protecting the pages again would hide a write from another storage over the same memory.
        is_own = self._protects(whole) or not any(other._protects(whole) for other in list(_known.values()))
        if is_own and pages.protect(whole):
            return Watched(whole, is_protected=True)
        clean = Watched(whole, is_protected=False)
        return clean if self.path and not Scanner([clean]).written() else None

    def _protects(self, others: range) -> bool:
        own = self.watched
        return bool(own and own.is_protected and own.pages.start < others.stop and others.start < own.pages.stop)


def _mark(tensor: torch.Tensor) -> bool:
    """Only parameters, since torch cannot resize a marked storage, and programs do resize buffers."""
    storage = tensor.untyped_storage()
    # NumPy has a pointer of its own, and keeps an alias. Handing one out makes a storage unresizable.
    has_aliases = torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor and `storage` are the two
    if not isinstance(tensor, torch.nn.Parameter) or (has_aliases and not storage.resizable()):
        return False
    try:
        tensor.detach()._lazy_clone()
    except RuntimeError:  # torch did not allocate this memory
        return False
    return True


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, Contents] = weakref.WeakKeyDictionary()


def contents_of(tensor: torch.Tensor, mappings: Mappings) -> Contents:
    storage, start = tensor.untyped_storage(), address_of_storage(tensor)
    memory = range(start, start + storage.nbytes())
    contents = _known.get(storage)
    if contents is None or contents.memory != memory:
        mapping = mappings.at(start) if len(memory) > _SMALL and pages.shows_writes() else None
        contents = _known[storage] = Contents(memory, mapping)
    return contents

"""Follows the bytes of one storage, whoever writes to them. torch's version counter misses `.data` and NumPy.

A storage is watched in the cheapest way that misses nothing:

- A small one is compared with a copy, and so are the ends of a large one, which share their pages with other data.
  In a mapped file that other data is more weights, so the comparing waits until such a page has been written.
- The kernel tells whether its whole pages were written, if it can protect them or they are clean pages of a file.
- Failing that, a parameter gets torch's copy-on-write mark, which any request for a writable pointer removes.
- Any other, such as shared memory, is checksummed at every call.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import xxhash

from ... import _torch
from ..._runtime import pages
from ..._runtime.memory import address_of_storage
from ..._runtime.pages import PAGE, Mapping, Mappings, Watched

_SMALL = 4 * PAGE


class Method(enum.Enum):
    COPY = enum.auto()
    PAGES = enum.auto()
    MARK = enum.auto()
    CHECKSUM = enum.auto()


class MappedFile:
    """The clean pages of a private mapping follow their file, even after it has been moved."""

    def __init__(self, path: str) -> None:
        try:
            self._descriptor: int | None = os.open(path, os.O_PATH)
        except OSError:
            self._descriptor = None
        else:
            weakref.finalize(self, os.close, self._descriptor)

    def state(self) -> Hashable:
        if self._descriptor is None:
            return None
        status = os.fstat(self._descriptor)
        return status.st_mtime_ns, status.st_size


_files: weakref.WeakValueDictionary[tuple[str, int], MappedFile] = weakref.WeakValueDictionary()


def _file_of(mapping: Mapping | None) -> MappedFile | None:
    if mapping is None or not mapping.path or mapping.is_shared:
        return None
    key = mapping.path, mapping.inode
    return _files.get(key) or _files.setdefault(key, MappedFile(mapping.path))


class Copy(NamedTuple):
    address: int
    content: bytes
    watched: Watched | None  # its pages, if the kernel tells of writes to them


class Contents:
    """What is known of a storage's bytes. All captures that use the storage share it."""

    def __init__(self, memory: range, mapping: Mapping | None) -> None:
        self.memory, self._mapping = memory, mapping
        self.method = Method.CHECKSUM
        self.checksum: int | None = None
        self.copies: list[Copy] = []
        self.watched: Watched | None = None
        self.file = _file_of(mapping)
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
            return _torch.is_copy_on_write(tensor)
        if self.file and self.file.state() != self.file_state:
            return False
        return all(ctypes.string_at(address, len(copy)) == copy for address, copy, _ in self.copies)

    def renew(self, tensor: torch.Tensor) -> None:
        """Begins to watch, and only then reads, so that no write falls between the two."""
        start, stop = self.memory.start, self.memory.stop
        self.file_state = self.file and self.file.state()
        self.watched = self._watch_pages() if len(self.memory) > _SMALL else None
        runs: list[tuple[int, int]] = []
        if self.watched:
            self.method = Method.PAGES
            runs = [(start, self.watched.pages.start * PAGE), (self.watched.pages.stop * PAGE, stop)]
        elif len(self.memory) <= _SMALL:
            self.method, runs = Method.COPY, [(start, stop)]
        else:
            self.method = Method.MARK if _mark(tensor) else Method.CHECKSUM
        self.copies = [self._copy(first, last) for first, last in runs if last > first]
        self.checksum = self._checksum_now()

    def _copy(self, start: int, stop: int) -> Copy:
        cover, watched = pages.covering(start, stop), None
        # Protecting a page that is still the file's hides no write from the other storages on it.
        if self.file and not pages.is_written(Watched(cover, is_protected=False)):
            watched = Watched(cover, pages.protect(cover))
        return Copy(start, ctypes.string_at(start, stop - start), watched)

    def _watch_pages(self) -> Watched | None:
        if self._mapping is None or self._mapping.is_shared:
            return None
        whole = range(-(-self.memory.start // PAGE), self.memory.stop // PAGE)
        # Protecting the pages again would hide a write from another storage over the same memory.
        is_own = self._protects(whole) or not any(other._protects(whole) for other in list(_known.values()))
        if is_own and pages.protect(whole):
            return Watched(whole, is_protected=True)
        clean = Watched(whole, is_protected=False)
        return clean if self.file and not pages.is_written(clean) else None

    def _protects(self, others: range) -> bool:
        own = self.watched
        return bool(own and own.is_protected and own.pages.start < others.stop and others.start < own.pages.stop)


def _mark(tensor: torch.Tensor) -> bool:
    """Only parameters, since a marked storage cannot grow as an operator's `out`, which buffers often are."""
    storage = tensor.untyped_storage()
    # NumPy has a pointer of its own, and keeps an alias. Handing one out makes a storage unresizable.
    has_aliases = _torch.use_count_of(storage) > 2  # the tensor and `storage` are the two
    if not isinstance(tensor, torch.nn.Parameter) or (has_aliases and not storage.resizable()):
        return False
    _unmark_before_resizing()
    try:
        _torch.lazy_clone(tensor.detach())
    except RuntimeError:  # torch did not allocate this memory
        return False
    return True


@functools.cache
def _unmark_before_resizing() -> None:
    """torch 2.13 resizes a marked storage without clearing the mark, after which every write to it raises."""

    def unmarking(resize: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(resize)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            is_dense = type(self) in (torch.Tensor, torch.nn.Parameter) and _torch.has_storage(self)
            storage = self.untyped_storage() if is_dense else self
            if type(storage) is torch.UntypedStorage and storage in _known:
                storage.data_ptr()  # a writable pointer
            return resize(self, *args, **kwargs)

        return wrapper

    for owner, name in (torch.UntypedStorage, "resize_"), (torch.Tensor, "resize_"), (torch.Tensor, "resize_as_"):
        setattr(owner, name, unmarking(getattr(owner, name)))


_known: weakref.WeakKeyDictionary[torch.UntypedStorage, Contents] = weakref.WeakKeyDictionary()


def contents_of(tensor: torch.Tensor, mappings: Mappings) -> Contents:
    storage, start = tensor.untyped_storage(), address_of_storage(tensor)
    memory = range(start, start + storage.nbytes())
    contents = _known.get(storage)
    if contents is None or contents.memory != memory:
        mapping = mappings.at(start) if pages.shows_writes() else None
        contents = _known[storage] = Contents(memory, mapping)
    return contents

"""Notices when weights change, so that what was folded and packed from them is made again."""

from __future__ import annotations

import functools
import time
from collections.abc import Hashable, Iterable, Sequence

import torch

from ... import _torch
from ..._capture import adapters
from ..._runtime.forks import new_lock
from ..._runtime.memory import address_of_storage
from ..._runtime.pages import Mappings, fault_count, is_written, merged, page_out
from ..._runtime.paging import LARGE_MODEL, release_leftovers
from ..._runtime.tripwire import Copies
from . import tripwires
from .storages import Contents, Method, contents_of

_lock = functools.cache(new_lock)
# It moves before any storage is watched anew, which wipes out the signs of a write for all who share the storage.
_epoch = 0


def _renew(contents: Contents, tensor: torch.Tensor) -> None:
    global _epoch
    if contents.checksum is None or contents.method is not Method.CHECKSUM:
        _epoch += 1
    contents.renew(tensor)


def reread(tensors: Iterable[torch.Tensor]) -> None:
    """After a write that may have left no sign."""
    mappings = Mappings()
    with _lock():
        for tensor in tensors:
            if adapters.is_adapted(tensor.device):
                adapters.note_write(tensor)
            elif _has_bytes(tensor):
                _renew(contents_of(tensor, mappings), tensor)


def _has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0 and address_of_storage(tensor) > 0


def _place_of(tensor: torch.Tensor) -> Hashable:
    address = tensor.const_data_ptr() if tensor.is_cpu else _torch.native_address_of(tensor.untyped_storage())  # type: ignore[attr-defined]
    return address, tensor.dtype, tensor.shape, tensor.stride()


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version_of(tensor)


class _QuickCheck:
    """Passes only if nothing shows any sign of a write."""

    def __init__(self, tensors: Sequence[torch.Tensor], storages: Sequence[Contents]) -> None:
        self.epoch, self.wire = _epoch, tripwires.on_tensors(tensors)
        self._files = list({(each.file, each.file_state) for each in storages if each.file})
        watched, compared = [each.watched for each in storages if each.watched], []
        for copy in (copy for each in storages for copy in each.copies):
            if copy.watched and not is_written(copy.watched):
                watched.append(copy.watched)
            else:
                compared.append((copy.address, copy.content))
        self._copies = Copies(compared) if compared else None
        self._watched = merged(watched)
        self._faults: Hashable = None

    def passes(self) -> bool:
        if self.wire is None or not self.wire.is_intact() or (self._copies and not self._copies.is_intact()):
            return False
        if self._watched and (faults := fault_count()) != self._faults:
            if any(map(is_written, self._watched)):
                return False
            self._faults = faults
        for file, state in self._files:
            if file.state() != state:
                return False
        return self.epoch == _epoch


class WeightGuard:
    """The state of some tensors at one moment. It does not keep them alive.

    Kernels read some weights where they lie, so only the values of those that are `copied` matter.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], copied: Sequence[bool]) -> None:
        self._on_device = [at for at, tensor in enumerate(tensors) if not tensor.is_cpu]
        self._copied = [is_copied and _has_bytes(tensor) for tensor, is_copied in zip(tensors, copied)]
        self._places = list(map(_place_of, tensors))
        self._versions = list(map(_version_of, tensors))
        self.checksum_seconds = 0.0
        self._quick: _QuickCheck | None = None
        self._checksummed: list[tuple[Contents, int | None]] = []
        self._holders: dict[Contents, int] = {}  # each storage, with the position of a tensor on it
        with _lock():
            self.stamps = self._read(tensors)  # each changes when its tensor's values do
            self._set_quick_check(tensors)

    @property
    def versions(self) -> list[int]:
        """torch's own counters when the guard last held, of the tensors that are not copied too."""
        return self._versions

    def page_out(self) -> None:
        """Kernels read the packed copies, so the pages that a checkpoint can give again need not stay in memory."""
        if sum(len(each.memory) for each in self._holders) < LARGE_MODEL:
            return
        for each in merged(each.watched for each in self._holders if each.file and each.watched):
            page_out(each.pages)
        release_leftovers()

    def is_untouched(self) -> bool:
        """A quick test that every tensor has its address and its geometry still. False may be a false alarm."""
        quick = self._quick
        return bool(quick and quick.wire and quick.wire.is_intact())

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        for at in self._on_device:
            if adapters.stamp_of(tensors[at]) is not self.stamps[at]:
                return False
        quick = self._quick
        if quick and quick.passes() and (not self._checksummed or self._checksums_hold()):
            return True
        with _lock():
            self._quick = None
            if list(map(_place_of, tensors)) != self._places or self._read(tensors) != self.stamps:
                return False
            self._set_quick_check(tensors)
            return True

    def _checksums_hold(self) -> bool:
        started = time.perf_counter()
        hold = all(each.has_its_checksum() and each.checksum == checksum for each, checksum in self._checksummed)
        self.checksum_seconds += time.perf_counter() - started
        return hold

    def _read(self, tensors: Sequence[torch.Tensor]) -> list[Hashable]:
        """The present stamps. Only the storages that show signs of a write are read again."""
        mappings, versions = Mappings(), list(map(_version_of, tensors))
        storages = {at: contents_of(tensor, mappings) for at, tensor in enumerate(tensors) if self._copied[at]}
        self._holders = {contents: at for at, contents in storages.items()}
        # A version moves when a write ends, and the write may have been under way at the last reading.
        written = {contents for at, contents in storages.items() if versions[at] != self._versions[at]}
        written.update(each for each, at in self._holders.items() if not each.looks_unwritten(tensors[at]))
        written.update(each for each in self._holders if each.watched and is_written(each.watched))
        for each in written:
            _renew(each, tensors[self._holders[each]])
        self._versions = versions
        stamps: list[Hashable] = [storages[at].checksum if at in storages else None for at in range(len(tensors))]
        for at in self._on_device:
            stamps[at] = adapters.stamp_of(tensors[at])
        return stamps

    def _set_quick_check(self, tensors: Sequence[torch.Tensor]) -> None:
        self._checksummed = [(each, each.checksum) for each in self._holders if each.method is Method.CHECKSUM]
        quick = _QuickCheck(tensors, list(self._holders))
        # Another thread may have written before the wire was set.
        marked = (each.looks_unwritten(tensors[at]) for each, at in self._holders.items() if each.method is Method.MARK)
        is_same = list(map(_place_of, tensors)) == self._places and list(map(_version_of, tensors)) == self._versions
        self._quick = quick if is_same and all(marked) else None

"""Gives back the memory that preparing a large model takes: its mapped checkpoint, the heap and the compiler."""

from __future__ import annotations

import _thread
import ctypes
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from .._system import trim_heap
from .pages import PAGE, Mappings, Watched, covering, merged, page_out, shows_writes, unmap_code

LARGE_MODEL = 32 << 20
_LARGE_CHECKPOINT = 256 << 20
_MOST_RESIDENT = 48 << 20
_PROBE = 8 << 20
_FAST_DISK = 300e6  # bytes a second
_PAUSE = 0.004


def _mapped_pages(tensors: Iterable[torch.Tensor]) -> list[range]:
    spans = [(each.const_data_ptr(), each.nbytes) for each in tensors if _is_dense(each)]  # type: ignore[attr-defined]
    if sum(size for _, size in spans) < _LARGE_CHECKPOINT or not shows_writes():
        return []
    mappings = Mappings()
    in_files = (
        covering(at, at + size) for at, size in spans if (found := mappings.at(at)).path and not found.is_shared
    )
    return [each.pages for each in merged(Watched(pages, False) for pages in in_files)]


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.nn.Parameter and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and tensor.numel() > 0 and tensor.is_contiguous()


def _reads_quickly(pages: range) -> bool:
    """A capture reads the checkpoint three times, which on a slow disk costs more than the memory is worth."""
    page_out(probed := pages[: _PROBE // PAGE])
    started = time.perf_counter()
    for page in probed:
        ctypes.string_at(page * PAGE, 1)
    return len(probed) * PAGE > _FAST_DISK * (time.perf_counter() - started)


def _resident_file_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[2]) * PAGE


def _keep_out(ranges: Sequence[range], is_over: threading.Event) -> None:
    least = _resident_file_bytes()
    while not is_over.wait(_PAUSE):
        if _resident_file_bytes() > least + _MOST_RESIDENT:
            for pages in ranges:
                page_out(pages)
            trim_heap()  # of what rounding left
            least = _resident_file_bytes()


def release_leftovers() -> None:
    """Of folding, packing and compiling."""
    trim_heap()
    unmap_code("libllvmlite.so")


@contextmanager
def paging_out(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keeps a mapped checkpoint from filling memory while a capture reads all of it, a layer at a time."""
    ranges, is_over = _mapped_pages(tensors), threading.Event()
    if sum(map(len, ranges)) * PAGE >= _LARGE_CHECKPOINT and _reads_quickly(max(ranges, key=len)):
        # Unknown to `threading`, since it must not count as a thread of the user's that may draw random numbers.
        _thread.start_new_thread(_keep_out, (ranges, is_over))
    try:
        yield
    finally:
        is_over.set()

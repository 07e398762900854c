"""An undo log, which lets a program write straight into its caller's tensors and still be given up halfway."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import torch


class UndoLog:
    """While it is open, this thread's programs may write to `tensors`. An error undoes those writes."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        # A device must hear of each write to its memory, so its tensors are written after the program.
        self._storages = {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu}
        self._steps: list[Callable[[], object]] = []

    def __enter__(self) -> UndoLog:
        self._outer, _thread.log = _thread.log, self
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        _thread.log = self._outer
        if error:
            self.undo()

    def covers(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def add(self, step: Callable[[], object]) -> None:
        """`step` puts back what is about to be overwritten."""
        self._steps.append(step)

    def undo(self) -> None:
        while self._steps:
            self._steps.pop()()


class _Thread(threading.local):
    log = UndoLog(())


_thread = _Thread()


def current_log() -> UndoLog:
    return _thread.log

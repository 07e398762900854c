"""Makes a fork safe. The child has one thread, and would wait for ever on the locks and the pool of the others."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch

from .. import _system

_OMP_PAUSE_SOFT = 1
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_registry = threading.RLock()
_held: list[Any] = []


def new_lock() -> Any:
    """A re-entrant lock that no other thread holds at a fork, so the child never sees work half done."""
    prepare()
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _hold_locks() -> None:
    """All or none, since their holders take them in any order."""
    while True:
        _registry.acquire()
        _held.append(_registry)
        for lock in list(_locks):
            if not lock.acquire(blocking=False):
                break
            _held.append(lock)
        else:
            return
        _release_locks()
        with lock:
            pass


def _release_locks() -> None:
    while _held:
        _held.pop().release()


@functools.cache
def prepare() -> None:
    if _system.runs_kernels() and not _system.IS_WINDOWS:  # elsewhere torch's threads are left to torch
        _end_threads_at_fork()
    _system.at_fork(before=_hold_locks, after_in_parent=_release_locks, after_in_child=_release_locks)


def _end_threads_at_fork() -> None:
    """GNU OpenMP starts its threads again at the next parallel region, in the parent and in the child."""
    end_threads = getattr(_system.openmp_library(), "omp_pause_resource_all", None)
    if end_threads:
        _system.at_fork(before=functools.partial(end_threads, _OMP_PAUSE_SOFT))
    else:
        _system.at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))

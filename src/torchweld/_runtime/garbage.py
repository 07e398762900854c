"""Graphs and plans are many objects that stay alive. At its usual pace, the garbage collector answers them with
full collections, each of which goes through all of torch's objects too.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .. import _system

_OBJECTS = 200_000  # between two collections of the youngest
_lock = threading.RLock()
_users: list[int] = []  # a thread for each entry
_usual: list[int] = []


@contextmanager
def collecting_rarely() -> Iterator[None]:
    with _lock:
        if not _users and 0 < (threshold := gc.get_threshold()[0]) < _OBJECTS:
            _usual.append(threshold)
            gc.set_threshold(_OBJECTS)
        _users.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _users.remove(threading.get_ident())
            _restore()


def _restore() -> None:
    """A threshold that the program has set meanwhile stays."""
    if _usual and not _users:
        usual = _usual.pop()
        if gc.get_threshold()[0] == _OBJECTS:
            gc.set_threshold(usual)


def _forget_other_threads() -> None:
    global _lock
    _lock, _users[:] = threading.RLock(), [each for each in _users if each == threading.get_ident()]
    _restore()


_system.at_fork(after_in_child=_forget_other_threads)

"""Reads and writes at an offset of an open file, on every system."""

from __future__ import annotations

import os
import threading

_CHUNK = 16 << 20
# Windows has no call that takes an offset. Nor does it fork, so a lock is enough to share a file's position.
_position_lock = threading.Lock()


def open_to_read(path: str | os.PathLike[str]) -> int:
    """A pipe does not wait for a writer, and Windows does not translate line ends."""
    return os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    with _position_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    """Gives the number of bytes read, which may be fewer than fit, and is zero at the file's end."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [target[:_CHUNK]], offset)  # macOS refuses 2 GiB at once
    content = read_at(descriptor, min(len(target), _CHUNK), offset)
    target[: len(content)] = content
    return len(content)


def write_at(descriptor: int, content: bytes, offset: int) -> None:
    """For a file that no other thread or process has open."""
    os.lseek(descriptor, offset, os.SEEK_SET)
    os.write(descriptor, content)

"""Checksums that files carry. A large file is hashed once, and trusted while the system says it is untouched."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable

from ..._codegen import cache
from ..._system import read_at, write_at

DIGEST_BYTES = 32
ALWAYS_HASHED_BYTES = 4 << 20
_CHUNK = 1 << 20
_MOST_STAMPS = 1024
# Within one tick of the file system's clock, a second write leaves a file's times as they were.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


def digest_of(descriptor: int, at: int) -> bytes:
    """SHA-256 of all but the digest itself, which lies at this offset."""
    spans = (0, at), (at + DIGEST_BYTES, os.fstat(descriptor).st_size)
    return digest_of_parts(
        read_at(descriptor, min(_CHUNK, end - offset), offset)
        for start, end in spans
        for offset in range(start, end, _CHUNK)
    )


def digest_of_parts(parts: Iterable[bytes]) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.digest()


def write_checksum(descriptor: int, at: int) -> None:
    write_at(descriptor, digest_of(descriptor, at), at)


def identity_of(descriptor: int) -> tuple[int, ...]:
    """Changes with every write. The last is the inode's change time, which no user can set."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_intact(descriptor: int, at: int) -> bool:
    identity, claimed = identity_of(descriptor), read_at(descriptor, DIGEST_BYTES, at)
    if identity[2] <= ALWAYS_HASHED_BYTES:
        return digest_of(descriptor, at) == claimed
    with contextlib.suppress(OSError):
        if (cache.private(cache.root() / "checked") / _stamp(identity, at, claimed)).exists():
            return True
    has_settled = _wait_for_tick(identity[-1])
    if digest_of(descriptor, at) != claimed:
        return False
    if has_settled and identity_of(descriptor) == identity:
        _keep(_stamp(identity, at, claimed))
    return True


def trust(descriptor: int, at: int, digest: bytes, written: tuple[int, ...]) -> None:
    """For a file that had the identity `written` once this process had synced it. A new name moves its ctime."""
    identity = identity_of(descriptor)
    is_as_written = identity[2] > ALWAYS_HASHED_BYTES and identity[:-1] == written[:-1]
    if is_as_written and _wait_for_tick(identity[-1]) and identity_of(descriptor) == identity:
        _keep(_stamp(identity, at, digest))


def _stamp(identity: tuple[int, ...], at: int, digest: bytes) -> str:
    return hashlib.sha256(repr((identity, at, digest)).encode()).hexdigest()


def _keep(stamp: str) -> None:
    with contextlib.suppress(OSError):
        cache.write_entry(cache.private(cache.root() / "checked"), stamp, "", b"", _MOST_STAMPS * DIGEST_BYTES)


def _wait_for_tick(changed_ns: int) -> bool:
    """Whether any later write is sure to show in the change time."""
    tick = _FINE_TICK_NS if changed_ns % 1_000_000_000 else _COARSE_TICK_NS
    left = changed_ns + tick - time.time_ns()
    if 0 < left <= _FINE_TICK_NS:
        time.sleep(left / 1e9)
    return left <= _FINE_TICK_NS

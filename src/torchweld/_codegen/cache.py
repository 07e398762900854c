"""The cache on disk, and the object files in it. It only saves time: when it cannot be used, work is done again."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 64 << 20
_DIGEST_BYTES = 32
_log = logging.getLogger("torchweld")


def root() -> Path:
    return Path(os.environ.get("TORCHWELD_CACHE") or platformdirs.user_cache_path("torchweld"))


def folder() -> Path:
    return root() / "kernels"


def private(path: Path) -> Path:
    """Makes the folder. Entries are machine code and weights, so nobody else may be able to write or read them."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {path}")
    return path


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        path = private(folder()) / f"{key}.o"
        entry = path.read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that what is in use is dropped last
    return code


def write(key: str, code: bytes) -> None:
    try:
        write_entry(private(folder()) / f"{key}.o", _digest(key, code) + code, MAX_BYTES)
    except OSError as error:
        _log.info("a kernel was not cached: %s", error)


def write_entry(path: Path, content: bytes, most_bytes: int) -> None:
    """Readers see the whole entry or none. The oldest files make room, and so do the drafts of killed processes."""
    handle, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    total = 0
    for entry, status in sorted(files_in(path.parent).items(), key=lambda item: -item[1].st_mtime):
        total += status.st_size
        if total > most_bytes:
            entry.unlink(missing_ok=True)


def files_in(path: Path) -> dict[Path, os.stat_result]:
    """At any depth, but for those that another process removes meanwhile."""
    found = {}
    for parent, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found[Path(parent, name)] = Path(parent, name).lstat()
    return found

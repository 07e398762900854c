"""Object files on disk. The cache only saves time: when it cannot be used, kernels are compiled again."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 64 << 20
_DIGEST_BYTES = 32
_log = logging.getLogger("torchweld")


def folder() -> Path:
    return Path(os.environ.get("TORCHWELD_CACHE") or platformdirs.user_cache_path("torchweld")) / "kernels"


def _private_folder() -> Path:
    """Entries are machine code, so nobody else may be able to write them."""
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {path}")
    return path


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (_private_folder() / f"{key}.o").read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    try:
        path = _private_folder()
        with tempfile.NamedTemporaryFile(dir=path, delete=False) as draft:
            draft.write(_digest(key, code) + code)
        os.replace(draft.name, path / f"{key}.o")
        _drop_oldest(path)
    except OSError as error:
        _log.info("a kernel was not cached: %s", error)


def _drop_oldest(path: Path) -> None:
    total = 0
    for entry in sorted(os.scandir(path), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MAX_BYTES:
            os.unlink(entry.path)

"""The cache on disk, and the object files in it. It only saves time: when it cannot be used, work is done again.

The folders may hold other people's files. A file is deleted only if a checksum shows that torchweld wrote it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from .._system import make_private

MAX_BYTES = 64 << 20
_DIGEST_BYTES = 32
_LARGEST_ENTRY = 64 << 20  # a larger file is not worth hashing: no kernel comes near it
_DRAFT_NAME = re.compile(r"(\.draft-([0-9a-f]{16})-[0-9a-f]{16}-)\w{8}")
_log = logging.getLogger("torchweld")


def root() -> Path:
    return Path(os.environ.get("TORCHWELD_CACHE") or platformdirs.user_cache_path("torchweld"))


def folder() -> Path:
    return root() / "kernels"


def private(path: Path) -> Path:
    """Makes the folder. Entries are machine code and weights, so nobody else may be able to write or read them."""
    make_private(path)
    return path


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _content_of(path: Path, key: str) -> bytes | None:
    """None unless the file is a whole entry that was written under this key."""
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_ENTRY:
            return None
        entry = path.read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == _digest(key, content) else None


def read(key: str) -> bytes | None:
    try:
        path = private(folder()) / f"{key}.o"
    except OSError:
        return None
    code = _content_of(path, key)
    if code is not None:
        with contextlib.suppress(OSError):
            os.utime(path)  # so that what is in use is dropped last
    return code


def write(key: str, code: bytes) -> None:
    try:
        write_entry(private(folder()), key, ".o", code, MAX_BYTES)
    except OSError as error:
        _log.info("a kernel was not cached: %s", error)


def write_entry(place: Path, key: str, suffix: str, content: bytes, most_bytes: int) -> None:
    """Readers see the whole entry or none. The oldest entries make room, and so do the drafts of killed processes."""
    with new_draft(place) as draft:
        draft.write_bytes(_digest(key, content) + content)
        replace_entry(draft, place / f"{key}{suffix}")
    _evict(place, suffix, most_bytes)


def replace_entry(draft: Path, path: Path) -> None:
    """A key is a hash, so a regular file with an entry's very name is that entry, however damaged."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.lstat().st_mode):
            raise FileExistsError(f"{path} is not a regular file")
    os.replace(draft, path)


def _draft_prefix(token: str) -> str:
    return f".draft-{token}-{_digest('torchweld draft', token.encode()).hex()[:16]}-"


@contextlib.contextmanager
def new_draft(place: Path) -> Iterator[Path]:
    """An empty temporary file. Its name holds a checksum, since a killed process leaves any content behind."""
    handle, name = tempfile.mkstemp(dir=place, prefix=_draft_prefix(os.urandom(8).hex()))
    os.close(handle)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def is_draft(path: Path) -> bool:
    found = _DRAFT_NAME.fullmatch(path.name)
    return found is not None and found[1] == _draft_prefix(found[2])


@functools.lru_cache(maxsize=1 << 15)
def _is_entry(path: Path, suffix: str, _version: tuple[int, ...]) -> bool:
    """A full cache asks at every write, so each version of a file is hashed once."""
    is_named = path.name.isascii() and path.name.endswith(suffix)
    return is_named and _content_of(path, path.name.removesuffix(suffix)) is not None


def _evict(place: Path, suffix: str, most_bytes: int) -> None:
    files = regular_files_in(place)
    if sum(status.st_size for status in files.values()) <= most_bytes:
        return
    total = 0
    for path, status in sorted(files.items(), key=lambda item: -item[1].st_mtime):
        if is_draft(path) or _is_entry(path, suffix, (status.st_ino, status.st_size, status.st_ctime_ns)):
            total += status.st_size
            if total > most_bytes:
                path.unlink(missing_ok=True)


def regular_files_in(place: Path) -> dict[Path, os.stat_result]:
    """Without links, what lies in subfolders, and files that another process removes meanwhile."""
    found = {}
    for path in place.iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.lstat()
    return {path: status for path, status in found.items() if stat.S_ISREG(status.st_mode)}


def files_in(path: Path) -> dict[Path, os.stat_result]:
    """At any depth, but for those that another process removes meanwhile."""
    found = {}
    for parent, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found[Path(parent, name)] = Path(parent, name).lstat()
    return found

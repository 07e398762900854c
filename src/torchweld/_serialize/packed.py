"""Packed weights on disk, which every process that loads the same file maps. Deleting them costs only time.

A bundle holds what one plan had to pack: a checksum, the length of an index, the index as JSON, and the tensors.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import stat
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .. import _system
from .._codegen import cache
from .._codegen.isa import Isa
from .._quant.files import in_units
from .._runtime.memory import CACHE_LINE, round_up
from .._runtime.views import View
from .format import checksums
from .format.container import span_of

MAX_BYTES = 16 << 30
_INDEX_AT = checksums.DIGEST_BYTES + 8
_LARGEST_INDEX = 64 << 20
_BUNDLE_NAME = re.compile(r"[0-9a-f]{32}\.packed")
_MARK_NAME = re.compile(r"dry-run-\d+")
_log = logging.getLogger("torchweld")


def folder() -> Path:
    return cache.root() / "weights"


@functools.cache
def code_fingerprint() -> str:
    """Any change to torchweld or torch may change the packing, so no version number has to be remembered."""
    package = Path(__file__).parent.parent
    total = hashlib.sha256(f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()}".encode())
    for path in sorted(package.rglob("*.py")) or sorted(package.rglob("*.pyc")):
        total.update(path.read_bytes())
    return total.hexdigest()


def _tensor_in(value: Any) -> torch.Tensor | None:
    """None for what cannot be mapped, such as oneDNN's own layouts."""
    tensor = value.buffer.constant if type(value) is View else value
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return None
    is_whole = tensor is value or value[1:] == View.of_constant(tensor)[1:]
    return tensor if is_whole and tensor.numel() and not tensor.is_conj() and not tensor.is_neg() else None


class PackedWeights:
    """The constants of one file on one instruction set, by key. The caller holds a lock."""

    def __init__(self, digest: bytes, isa: Isa) -> None:
        self._key = hashlib.sha256(digest + f"{isa.name} {code_fingerprint()}".encode()).hexdigest()[:32]
        self._mapped: dict[str, Any] = {}
        self._own: dict[str, Any] = {}  # in this process's memory
        self._bundles: set[str] = set()
        self._has_news = False

    def _folder(self) -> Path:
        return cache.private(cache.private(folder()) / self._key)

    def get(self, key: str) -> Any:
        if key not in self._mapped and key not in self._own:
            self._map_new_bundles()
        return self._own.get(key, self._mapped.get(key))

    def add(self, key: str, value: object) -> None:
        self._own[key], self._has_news = value, True

    def has_mark(self, mark: str) -> bool:
        with contextlib.suppress(OSError):
            return (self._folder() / mark).exists()
        return False

    def set_mark(self, mark: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder() / mark).touch()

    def share(self) -> bool:
        """Moves what was added to the disk. If so, a plan that points at the old copies should be made again."""
        if not self._has_news:
            return False
        self._has_news = False
        self._map_new_bundles()  # another worker may have been faster
        unshared = {key: self._own[key] for key in sorted(self._own.keys() - self._mapped.keys())}
        try:
            self._write({key: value for key, value in unshared.items() if _tensor_in(value) is not None})
        except OSError as error:
            _log.info("packed weights were not cached: %s", error)
        self._map_new_bundles()
        before, self._own = self._own, {key: value for key, value in self._own.items() if key not in self._mapped}
        return len(self._own) < len(before)

    def _map_new_bundles(self) -> None:
        with contextlib.suppress(OSError):
            place = self._folder()
            for name in sorted(set(os.listdir(place)) - self._bundles):
                if _is_bundle(place / name):
                    self._mapped = _read_bundle(place / name) | self._mapped
                    self._bundles |= {name} if (place / name).exists() else set()
                    with contextlib.suppress(OSError):
                        os.utime(place)  # so that what is in use is dropped last

    def _write(self, values: Mapping[str, object]) -> None:
        if not values:
            return
        index, spans, size = {}, list[Any](), 0
        for key, value in values.items():
            tensor: Any = _tensor_in(value)
            spans.append(span_of(tensor).view(torch.uint8).numpy().data)
            dtype = str(tensor.dtype).removeprefix("torch.")
            index[key] = [type(value) is View, dtype, tensor.shape, tensor.stride(), size, len(spans[-1])]
            size += _padded(len(spans[-1]))
        text = json.dumps({"model": self._key, "tensors": index}).encode()
        place = self._folder()
        _make_room(place, size)
        head = bytes(checksums.DIGEST_BYTES) + len(text).to_bytes(8, "little") + text
        parts = [each for part in (head, *spans) for each in (part, bytes(_padded(len(part)) - len(part)))]
        with cache.new_draft(place) as draft, draft.open("r+b") as file, ThreadPoolExecutor(1) as hasher:
            digest = hasher.submit(checksums.digest_of_parts, [head[checksums.DIGEST_BYTES :], *parts[1:]])
            file.writelines(parts)
            file.seek(0)
            file.write(digest.result())
            file.flush()
            os.fsync(file.fileno())
            path, written = place / _bundle_name(text), checksums.identity_of(file.fileno())
            try:
                os.link(draft, path)  # never replaces, so workers that start together all map the first one's file
            except FileExistsError:
                if not _is_bundle(path):
                    cache.replace_entry(draft, path)
        with path.open("rb") as bundle:
            checksums.trust(bundle.fileno(), 0, digest.result(), written)


def _bundle_name(index: bytes) -> str:
    return f"{hashlib.sha256(index).hexdigest()[:32]}.packed"


def _is_bundle(path: Path) -> bool:
    """Whether torchweld wrote this file here: its name is the hash of its index, and the index names its folder."""
    try:
        if not _BUNDLE_NAME.fullmatch(path.name) or not stat.S_ISREG(path.lstat().st_mode):
            return False
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_INDEX_AT)[checksums.DIGEST_BYTES :], "little")
            index = file.read(length) if length <= _LARGEST_INDEX else b""
        return path.name == _bundle_name(index) and json.loads(index)["model"] == path.parent.name
    except (OSError, ValueError):
        return False


def _padded(size: int) -> int:
    """The spare line lets a kernel read a whole vector at a tensor's end."""
    return round_up(size, CACHE_LINE) + CACHE_LINE


def _read_bundle(path: Path) -> dict[str, Any]:
    """A damaged one is removed, and gives nothing."""
    with path.open("rb") as file:
        is_good = _system.is_own(os.fstat(file.fileno())) and checksums.is_intact(file.fileno(), 0)
        pages = _system.map_file(file.fileno()) if is_good else None
    if pages is None:
        with contextlib.suppress(OSError):
            path.unlink()
        return {}
    end = _INDEX_AT + int.from_bytes(pages[checksums.DIGEST_BYTES : _INDEX_AT], "little")
    index = json.loads(pages[_INDEX_AT:end])
    content, values = torch.frombuffer(pages, dtype=torch.uint8)[_padded(end) :], {}
    for key, (is_view, dtype, shape, strides, start, size) in index["tensors"].items():
        tensor = content[start : start + size].view(getattr(torch, dtype)).as_strided(shape, strides)
        values[key] = View.of_constant(tensor) if is_view else tensor
    return values


def _entries_in(place: Path) -> dict[Path, int]:
    """The size of each file that torchweld wrote in a model's folder. Other things may lie there too."""
    try:
        files = {} if place.is_symlink() else cache.regular_files_in(place)
    except OSError:
        return {}
    entries = {path: status.st_size for path, status in files.items() if cache.is_draft(path) or _is_bundle(path)}
    # A mark is empty, so only the entries beside it can show whose it is.
    marks = {path: 0 for path, status in files.items() if _MARK_NAME.fullmatch(path.name) and not status.st_size}
    return entries | marks if entries else {}


def _make_room(place: Path, size: int) -> None:
    """Drops the models that were used longest ago. A process that has mapped one keeps its pages."""
    models = {each: entries for each in place.parent.iterdir() if (entries := _entries_in(each))}
    sizes = {each: sum(entries.values()) for each, entries in models.items()}
    if sizes.get(place, 0) + size > MAX_BYTES:
        raise OSError(
            f"they take {in_units(sizes.get(place, 0) + size)}, over the cache's limit of {in_units(MAX_BYTES)}"
        )
    for other in sorted(sizes.keys() - {place}, key=_last_use):
        if sum(sizes.values()) + size > MAX_BYTES:
            with contextlib.suppress(OSError):
                for entry in models[other]:
                    entry.unlink(missing_ok=True)
                other.rmdir()  # fails if anything else lies there
            del sizes[other]
    if shutil.disk_usage(place).free < 2 * size:
        raise OSError("they would take over half of the disk's free space")


def _last_use(place: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return place.stat().st_mtime
    return 0.0

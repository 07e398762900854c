"""The file: safetensors, in which two byte tensors hold the model's document and the checksum."""

from __future__ import annotations

import json
import math
import os
import re
import stat
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._ir.graph import Spec
from ..._quant.files import in_units, replacing
from ..._runtime.views import dense_strides, extent
from ..._system import open_to_read, read_at, read_into
from . import checksums, limits
from .errors import ModelFileError, require, shown, typed, within

VERSION = 2
_VERSION_KEY, _DOCUMENT, _CHECKSUM = "torchweld", "__model__", "__sha256__"
_NOT_OURS = "it is not a saved torchweld model"
_STORED = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
}


class _Stored(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()),), (1,))


def write(path: str | os.PathLike[str], document: bytes, tensors: Mapping[str, torch.Tensor]) -> None:
    import safetensors.torch  # only saving needs it

    stored, storages = {}, set()
    for name, tensor in tensors.items():
        plain = tensor.detach() if tensor.is_contiguous() else span_of(tensor.detach())
        plain = torch.view_as_real(plain) if plain.is_complex() else plain
        require(plain.dtype in _STORED.values(), f"{name} is of {tensor.dtype}, which the format lacks")
        storage = plain.untyped_storage().data_ptr()
        stored[name] = plain.clone() if storage in storages else plain  # safetensors refuses shared memory
        storages.add(storage)
    stored[_DOCUMENT] = torch.frombuffer(bytearray(document), dtype=torch.uint8)
    stored[_CHECKSUM] = torch.zeros(checksums.DIGEST_BYTES, dtype=torch.uint8, device="cpu")
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(stored, draft, {_VERSION_KEY: str(VERSION)})
        except safetensors.SafetensorError as error:
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1])), os.fspath(path)) from None
            raise
        with draft.open("r+b") as file:
            checksums.write_checksum(file.fileno(), _index(file.fileno())[_CHECKSUM].start)


def _index(descriptor: int) -> dict[str, _Stored]:
    size, start = os.fstat(descriptor).st_size, read_at(descriptor, 9, 0)
    require(len(start) == 9, f"it is cut short, at {size} bytes")
    require(start[8:] == b"{", _NOT_OURS)
    length = int.from_bytes(start[:8], "little")
    within(length, limits.HEADER_BYTES, "the header's size")
    require(8 + length <= size, f"it is cut short, at {size} bytes")
    try:
        header = json.loads(read_at(descriptor, length, 8))
    except (ValueError, RecursionError):
        raise ModelFileError(f"its header is damaged, or {_NOT_OURS}") from None
    version = typed(header.pop("__metadata__", {}), dict, "the metadata").get(_VERSION_KEY)
    require(version is not None, _NOT_OURS)
    require(
        version in [str(each + 1) for each in range(VERSION)],
        f"it has format {shown(version)}, and this torchweld reads 1 to {VERSION}: a newer torchweld may open it",
    )
    index, end = {}, 0
    for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        shape = tuple(typed(each, int, "a size") for each in fields["shape"])
        within(len(shape), limits.AXES._replace(most=limits.AXES.most + 1), "a tensor's number of axes")
        dtype, first = _STORED[fields["dtype"]], end
        end += math.prod(shape) * dtype.itemsize
        require(
            min(shape, default=0) >= 0 and fields["data_offsets"] == [first, end],
            f"its header is damaged at {shown(name)}",
        )
        index[name] = _Stored(dtype, shape, 8 + length + first, 8 + length + end)
    whole = 8 + length + end
    require(whole <= size, f"it is cut short, by {in_units(whole - size)} of {in_units(whole)}: get the file again")
    require(whole == size, f"it was altered: {size - whole} bytes follow its end")
    require(_DOCUMENT in index and _CHECKSUM in index, f"its header is damaged, or {_NOT_OURS}")
    require(index[_CHECKSUM][:2] == (torch.uint8, (checksums.DIGEST_BYTES,)), "its header is damaged at the checksum")
    return index


class ModelFile:
    """A checked file, held open so that it may be replaced or deleted. Tensors are read only when they are needed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name, self.path = os.fspath(path), os.path.abspath(path)
        self._descriptor = open_to_read(path)
        weakref.finalize(self, os.close, self._descriptor)
        require(stat.S_ISREG(os.fstat(self._descriptor).st_mode), "it is not a regular file")
        self._identity = checksums.identity_of(self._descriptor)
        self.nbytes = os.fstat(self._descriptor).st_size
        self._index = _index(self._descriptor)
        document, self._checksum_at = self._index[_DOCUMENT], self._index[_CHECKSUM].start
        within(document.end - document.start, limits.DOCUMENT_BYTES, "the document's size")
        self.digest = read_at(self._descriptor, checksums.DIGEST_BYTES, self._checksum_at)
        require(checksums.is_intact(self._descriptor, self._checksum_at), "it was altered: its checksum does not match")

    def document(self) -> bytes:
        return self._bytes(self._index[_DOCUMENT]).numpy().tobytes()

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        """As they lie in the file, for writing it again."""
        found = {name: stored for name, stored in self._index.items() if name not in (_DOCUMENT, _CHECKSUM)}
        return {
            name: self.read(name, Spec(shape, dtype, dense_strides(shape)))
            for name, (dtype, shape, _, _) in found.items()
        }

    def check(self, name: Any, spec: Spec) -> None:
        """That `read` can give this tensor."""
        require(typed(name, str, "a tensor's name") in self._index, f"it has no tensor {shown(name)}")
        stored, size = self._index[name], extent(spec.shape, spec.strides or ()) * spec.dtype.itemsize
        fits = stored.dtype == spec.dtype.to_real() and stored.end - stored.start == size
        require(fits, f"the tensor {shown(name)} is not what its graph describes")

    def read(self, name: str, spec: Spec) -> torch.Tensor:
        self.check(name, spec)
        content, strides = self._bytes(self._index[name]), spec.strides or ()
        if not len(content):
            return torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device="cpu")
        return content.view(spec.dtype).as_strided(spec.shape, strides)

    def _bytes(self, stored: _Stored) -> torch.Tensor:
        """A copy and not a mapping, which would follow a later write to the file, or crash if it were cut."""
        content = torch.empty(stored.end - stored.start, dtype=torch.uint8, device="cpu")
        left = content.numpy().data
        while left and (count := read_into(self._descriptor, left, stored.end - len(left))):
            left = left[count:]
        now = checksums.identity_of(self._descriptor)
        # A rename or a chmod moves the change time alone, and then only the checksum can tell.
        same = now == self._identity or (now[:-1] == self._identity[:-1] and self._is_as_loaded())
        require(same and not left, f"{self.name}: it was written to after it was loaded: load it again")
        self._identity = now
        return content

    def _is_as_loaded(self) -> bool:
        return checksums.digest_of(self._descriptor, self._checksum_at) == self.digest

"""A loaded model's constants. Each is named by how it is computed, in words that are the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _torch
from .._backends.constants import Constants
from .._codegen.formula import Formula
from .._ir.graph import Spec, with_ancestors
from .format.container import span_of
from .packed import PackedWeights

_SPELT_OUT = (
    *(type(None), int, float, complex, str, bytes, range, slice, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, _torch.OpOverload),
)


class _Unnameable(Exception):
    """Two such values may look alike and differ, as two lambdas do."""


class FileConstants(Constants):
    """Weights are read from the file only for what the cache lacks, and are not kept."""

    def __init__(
        self, weights: Mapping[int, str], read: Callable[[str], torch.Tensor], packed: PackedWeights, context: str
    ) -> None:
        """`weights` has each placeholder's name in the file. `context` is all else that the values depend on."""
        super().__init__({})
        self._names, self._read, self._packed, self._context = weights, read, packed, context
        self._digests: dict[Node | Formula, str] = {}
        self._keys: dict[tuple[Node, Hashable], str | None] = {}
        self._unshared: dict[tuple[Node, Hashable], Any] = {}

    def value(self, node: Node, form: Hashable = None, shape: Callable[[Any], Any] = lambda value: value) -> Any:
        if (node, form) not in self._keys:
            try:
                for step in with_ancestors(node, self._digests.__contains__):  # inputs first: no deep recursion
                    self._text(step)
                self._keys[node, form] = _digest(self._text((self._context, node, form)).encode())
            except _Unnameable:
                self._keys[node, form], self._unshared[node, form] = None, shape(self._value(node))
        key = self._keys[node, form]
        if key is None:
            return self._unshared[node, form]
        if (value := self._packed.get(key)) is None:
            self._packed.add(key, value := shape(self._value(node)))
        return value

    def _weight(self, position: int) -> torch.Tensor:
        return self._read(self._names[position])

    def _text(self, value: object) -> str:
        if isinstance(value, (Node, Formula)):
            if value not in self._digests:
                self._digests[value] = _digest(self._text(self._parts(value)).encode())
            return self._digests[value]
        if isinstance(value, _SPELT_OUT):
            return repr(value)
        if isinstance(value, (tuple, list)):
            return f"({','.join(map(self._text, value))})"
        if isinstance(value, Mapping):
            return self._text(list(value.items()))
        if isinstance(value, torch.Tensor):
            content = span_of(value).view(torch.uint8).numpy().tobytes() if value.numel() else b""
            return self._text((Spec(value.shape, value.dtype, value.stride()), _digest(content)))
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]
            return self._text((type(value).__qualname__, fields))
        if isinstance(value, frozenset):
            return self._text(sorted(map(self._text, value)))
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)) and "<" not in value.__qualname__:
            return f"{value.__module__}.{value.__qualname__}"
        raise _Unnameable

    def _parts(self, value: Node | Formula) -> Sequence[Any]:
        if isinstance(value, Formula):
            return value.op, value.dtype, value.args, value.detail
        if value.op == "placeholder":
            return "weight", self._names[value.meta["position"]]
        return value.target, value.args, value.kwargs


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]

"""Makes every spelling of the device equal. torch gives each tensor the index 0, and tells that from no index."""

from __future__ import annotations

import ctypes

import torch

from .memory import NAME

_SPELLINGS = NAME, f"{NAME}:0"
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_stock_equals, _stock_hash = torch.device.__eq__, torch.device.__hash__


class _TypeObject(ctypes.Structure):
    """As CPython's headers declare it, as far as the flags."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("ob_size_to_tp_as_buffer", ctypes.c_void_p * 19),
        ("tp_flags", ctypes.c_ulong),
    )


def _is_ours(value: object) -> bool:
    if type(value) is torch.device:
        return value.type == NAME and not value.index
    return type(value) is str and value in _SPELLINGS


def _equals(device: torch.device, other: object) -> bool:
    same = _stock_equals(device, other)
    return True if same is not True and device.type == NAME and _is_ours(device) and _is_ours(other) else same


def _differs(device: torch.device, other: object) -> bool:
    same = _equals(device, other)
    return same if same is NotImplemented else not same


def _hash(device: torch.device) -> int:
    return hash(NAME) if _is_ours(device) else _stock_hash(device)


def register() -> None:
    """The class cannot be subclassed or changed, so its flag against changes is lifted for a moment."""
    kinds = torch.device, int, _TypeObject
    if any(_TypeObject.from_address(id(kind)).tp_flags != kind.__flags__ for kind in kinds):
        return
    declared, was_immutable = _TypeObject.from_address(id(torch.device)), torch.device.__flags__ & _IMMUTABLE
    declared.tp_flags &= ~_IMMUTABLE
    try:
        for name, method in (("__eq__", _equals), ("__ne__", _differs), ("__hash__", _hash)):
            setattr(torch.device, name, method)
    finally:
        declared.tp_flags |= was_immutable

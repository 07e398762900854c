"""Tells whether a capture's first result is eager's, but for rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._capture.adapters import to_host
from .guards.watches import is_same

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1  # relative L2
_NOISE = 1e-2  # values below this are held to the tolerance as if they were this large, since sums cancel
_NEAR_TIES = 0.02  # the share of whole numbers that rounding may flip, as after argmax or a comparison


def difference(got: Sequence[object], want: Sequence[object], compares_values: bool, has_halves: bool) -> str:
    """How two lists of leaves differ, or "" if they agree."""
    if len(got) != len(want):
        return f"it has {len(got)} values for eager's {len(want)}"
    for index, (ours, eagers) in enumerate(zip(got, want)):
        if not (isinstance(ours, torch.Tensor) and isinstance(eagers, torch.Tensor)):
            found = "" if _is_same_number(ours, eagers) else "another value"
        else:
            found = _other_form(ours, eagers)
            if compares_values and not found and ours.numel():
                found = _other_values(to_host(ours.detach()), to_host(eagers.detach()), has_halves)
        if found:
            return f"value {index} has {found}"
    return ""


def _is_same_number(ours: object, eagers: object) -> bool:
    return is_same(ours, eagers) or (type(ours) is type(eagers) is float and math.isclose(ours, eagers))


def _strides(tensor: torch.Tensor) -> list[int]:
    """Those that matter."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]


def _other_form(ours: torch.Tensor, eagers: torch.Tensor) -> str:
    if (ours.dtype, ours.shape, ours.layout) != (eagers.dtype, eagers.shape, eagers.layout):
        return f"{ours.dtype} of {tuple(ours.shape)} for eager's {eagers.dtype} of {tuple(eagers.shape)}"
    if ours.layout is torch.strided and _strides(ours) != _strides(eagers):
        return f"the strides {ours.stride()} for eager's {eagers.stride()}"
    return ""


def _other_values(ours: torch.Tensor, eagers: torch.Tensor, has_halves: bool) -> str:
    if ours.layout is not torch.strided:
        ours, eagers = ours.to_dense(), eagers.to_dense()
    if ours.is_complex():
        ours, eagers = (torch.view_as_real(each.resolve_conj()) for each in (ours, eagers))
    if not ours.is_floating_point():
        flipped = int((ours != eagers).sum())
        allowed = (_HALF_TOLERANCE if has_halves else _NEAR_TIES) * ours.numel()
        return f"{flipped} other numbers among {ours.numel()}" if flipped > allowed else ""
    if ours.dtype != torch.float64:
        ours, eagers = ours.float(), eagers.float()
    error, size = _norm(ours - eagers), _norm(eagers)
    if not math.isfinite(error + size):
        is_finite = eagers.isfinite()
        if not torch.where(is_finite, ours.isfinite(), (ours == eagers) | (ours.isnan() & eagers.isnan())).all():
            return "NaN or infinity in other places"
        error, size = _norm(ours[is_finite].double() - eagers[is_finite]), _norm(eagers[is_finite])
    relative = error / max(size, _NOISE * math.sqrt(ours.numel()))
    return f"a relative error of {relative:.2g}" if relative > (_HALF_TOLERANCE if has_halves else _TOLERANCE) else ""


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))

"""Rounds a weight column by column, and lets the later columns make up for each one's error.

The method is that of GPTQ (Frantar and others, 2022). It needs the second moments of the layer's input.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._codegen.formats import BLOCK, INT4
from .._codegen.isa import Isa
from .._ir.grouped import grid_of
from .rounding import searched

_DAMPING = 0.01  # of the mean moment, so that the moments have an inverse
_SPAN = 256  # columns whose errors are passed on together


def error_shares(moments: Tensor) -> Tensor | None:
    """An upper triangle: row i says how column i's error is shared out. None if the moments say nothing."""
    padding, level = -len(moments) % BLOCK, moments.diagonal().mean()
    damped = F.pad(moments / level, (0, padding, 0, padding))
    damped.diagonal().add_(_DAMPING)
    # Reversed, the factor's inverse is the factor of the inverse, which saves a second factorisation.
    lower, failure = torch.linalg.cholesky_ex(damped.flip(0, 1))
    if failure or not lower.isfinite().all():
        return None
    return torch.linalg.solve_triangular(lower.flip(0, 1), torch.eye(len(lower), device="cpu"), upper=True)


def compensated(weight: Tensor, shares: Tensor, isa: Isa) -> Tensor:
    """In int4, as `searched` gives it."""
    columns = F.pad(weight.float(), (0, len(shares) - weight.shape[1])).T.clone(memory_format=torch.contiguous_format)
    codes, errors, halves = torch.empty_like(columns), torch.empty_like(columns), []
    for left in range(0, len(columns), _SPAN):
        right = min(left + _SPAN, len(columns))
        for start in range(left, right, INT4.group):
            group = slice(start, start + INT4.group)
            halves.append(_round_group(columns[group], shares[group, group], codes[group], errors[group], isa))
            columns[group.stop : right].addmm_(shares[group, group.stop : right].T, errors[group], alpha=-1)
        columns[right:].addmm_(shares[left:right, right:].T, errors[left:right], alpha=-1)
    quads = codes.T.to(torch.uint8).reshape(len(weight), -1, BLOCK // 8, 2, 4)
    lanes = (quads[..., 0, :] | quads[..., 1, :] << 4).contiguous().view(torch.int32).flatten(2)
    scales = torch.stack(halves, 1).view(torch.int32)
    return torch.cat([lanes, scales[..., None]], 2).flatten(1)


def _round_group(columns: Tensor, shares: Tensor, codes: Tensor, errors: Tensor, isa: Isa) -> Tensor:
    """Fills `codes` and `errors`, and gives each row's scale and zero point as they are stored."""
    half = searched(columns.T, INT4, shares.diagonal() ** -2, isa)[:, -1].to(torch.int16)
    scale, zero = grid_of(half)
    for at, column in enumerate(columns):
        codes[at] = ((column / scale).round_() + zero).clamp_(0, 15).nan_to_num_()
        errors[at] = (column - (codes[at] - zero) * scale) / shares[at, at]
        columns[at + 1 :].addr_(shares[at, at + 1 :], errors[at], alpha=-1)
    return half

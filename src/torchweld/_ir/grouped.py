"""What weights and inputs mean once they are rounded in groups. `_codegen/formats.py` has the layouts."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._codegen.formats import BLOCK, HEADROOM, LEAST_MAGNITUDE, PAIR_MARGIN, ZERO_BITS, WeightFormat


def decoded_weights(rows: Tensor, format: WeightFormat, depth: int) -> Tensor:
    """From rows of int32 lanes to float32."""
    blocks = rows.reshape(len(rows), -1, format.block_lanes)
    codes, last = blocks[..., :-1].contiguous(), blocks[..., -1:].contiguous()
    if not format.has_zero_points:
        return (codes.view(torch.int8) * last.view(torch.float32)).flatten(1)[:, :depth]
    quads = codes.view(torch.uint8).unflatten(-1, (-1, 4))
    nibbles = torch.cat([quads & 15, quads >> 4], -1).reshape(len(rows), -1, format.group)
    scales, zeros = grid_of(last.view(torch.int16).reshape(len(rows), -1, 1))
    return ((nibbles - zeros) * scales).flatten(1)[:, :depth]


def grid_of(halves: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and the zero points in these halves of lanes."""
    bits = halves.int() & 0xFFFF
    return (bits >> ZERO_BITS << (15 + ZERO_BITS)).view(torch.float32), (bits & 15).float()


def rounded_inputs(x: Tensor, format: WeightFormat) -> Tensor:
    """Each group becomes whole multiples of one step, at most 127 of them."""
    depth = x.shape[-1]
    groups = F.pad(x.float() / HEADROOM, (0, -depth % BLOCK)).unflatten(-1, (-1, format.group))
    largest = groups.abs().amax(-1, keepdim=True)
    if not format.has_zero_points:
        largest = largest.maximum((groups[..., ::2] + groups[..., 1::2]).abs().amax(-1, keepdim=True) * PAIR_MARGIN)
    codes = (groups * torch.where(largest > LEAST_MAGNITUDE, torch.full_like(largest, 127) / largest, 0)).round()
    return (codes * (largest / 127 * HEADROOM)).flatten(-2)[..., :depth]

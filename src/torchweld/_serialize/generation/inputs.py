"""The tensors that one step of generation is given, beside the cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Source(NamedTuple):
    """What an encoder reads."""

    tokens: Tensor
    mask: Tensor


def step_inputs(tokens: Tensor, mask: Tensor, span: range, source: Source | None) -> dict[str, Tensor]:
    """For these tokens, when the cache holds those before. `mask` is the prompt's. A trace takes what it needs."""
    start, stop = span.start, span.stop
    given = {"tokens": tokens[:, start:stop].contiguous()}
    if source is not None:
        return given | {"source": source.tokens, "source_mask": source.mask}
    positions, replied = (mask.cumsum(1) - 1) * mask, max(stop - mask.shape[1], 0)
    # As in transformers, a reply counts on from the prompt's last position, even if that is padding.
    positions = torch.cat([positions, positions[:, -1:] + torch.arange(1, replied + 1)], 1)
    seen = torch.nn.functional.pad(mask, (0, stop - mask.shape[1]), value=1).contiguous()
    return given | {"mask": seen, "positions": positions[:, start:stop].contiguous()}

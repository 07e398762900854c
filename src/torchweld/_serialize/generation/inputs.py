"""The tensors that one step of generation is given, beside the cache."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Source(NamedTuple):
    """What an encoder reads."""

    tokens: Tensor
    mask: Tensor


def step_inputs(tokens: Tensor, mask: Tensor, start: int, stop: int, source: Source | None) -> dict[str, Tensor]:
    """For the tokens from `start` to `stop`, when the cache holds those before. A trace takes what it needs."""
    given = {"tokens": tokens[:, start:stop].contiguous()}
    if source is not None:
        return given | {"source": source.tokens, "source_mask": source.mask}
    seen = mask[:, :stop].contiguous()
    positions = (seen.cumsum(1) - 1)[:, start:] * seen[:, start:]
    return given | {"mask": seen, "positions": positions}

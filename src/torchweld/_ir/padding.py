"""Which positions of a batch of sequences are live: those that can reach a result. The others need not be computed."""

from __future__ import annotations

import torch
from torch import Tensor

RUN_WORDS = 3


def sliced_positions(length: int, start: int | None, stop: int | None) -> Tensor:
    live = torch.zeros(1, length, dtype=torch.bool, device="cpu")
    live[:, start:stop] = True
    return live


def runs_of(live: Tensor) -> Tensor:
    """For each sequence: its first live position, the length of its one run, and those lengths summed so far."""
    counts = live.sum(1)
    return torch.stack([live.byte().argmax(1), counts, counts.cumsum(0)], 1)

"""Operators that route the tokens of a mixture of experts. The experts themselves are a `linear` with `ends`."""

from __future__ import annotations

import torch
from torch import Tensor

from .graph import Size

PARTS = ("counts", "ends", "ordered", "order", "ranks")  # of what `counting_sort` gives


def top_places(scores: Tensor, count: int, is_exact: bool) -> Tensor:
    """Of each row's highest scores, from the best. Unless `is_exact`, equal scores may come in any order."""
    return scores.topk(count).indices


def counting_sort(keys: Tensor, bins: int) -> Tensor:
    """One after another: each key's count, where its run ends, the sorted keys, their places, and each place's rank."""
    (ordered, order), counts = keys.sort(stable=True), keys.bincount(minlength=bins)
    return torch.cat([counts, counts.cumsum(0), ordered, order, order.argsort()])


def lengths_of_parts(length: Size, bins: int) -> list[Size]:
    return [bins, bins, length, length, length]

"""Observers watch a layer's input during calibration, and give the range of each channel."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .correlations import RowSample

_MOST_PIXELS = 4096  # that one image counts for, since its pixels are alike


class MinMax:
    """The least and the greatest value seen. Nothing in the calibration data is clipped."""

    def __init__(self) -> None:
        self.extremes: tuple[Tensor, Tensor] | None = None
        self._sum: Tensor | float = 0.0
        self.count = 0

    def observe(self, rows: Tensor) -> None:
        """`rows` has one column for each channel."""
        low, high = rows.amin(0), rows.amax(0)
        self.extremes = self._combine(*self.extremes, low, high) if self.extremes else (low, high)
        self._sum, self.count = self._sum + rows.sum(0).double(), self.count + len(rows)

    def _combine(self, low: Tensor, high: Tensor, new_low: Tensor, new_high: Tensor) -> tuple[Tensor, Tensor]:
        return low.minimum(new_low), high.maximum(new_high)

    def range(self) -> tuple[Tensor, Tensor]:
        assert self.extremes
        return self.extremes

    def mean(self) -> Tensor:
        return torch.as_tensor(self._sum / self.count).float()


class MovingAverage(MinMax):
    """An average of the batches' extremes, so that one odd batch does not widen the range."""

    LEAST_WEIGHT = 0.01

    def __init__(self) -> None:
        super().__init__()
        self._batches = 1

    def _combine(self, low: Tensor, high: Tensor, new_low: Tensor, new_high: Tensor) -> tuple[Tensor, Tensor]:
        # A plain mean at first, or the first batch would outweigh the next hundred.
        self._batches += 1
        weight = max(1 / self._batches, self.LEAST_WEIGHT)
        return low.lerp(new_low, weight), high.lerp(new_high, weight)


class Histogram(MinMax):
    """Clips the ranges at the magnitude where clipping and rounding together lose least."""

    _BINS_PER_OCTAVE, _OCTAVES = 16, 80

    def __init__(self) -> None:
        super().__init__()
        self._counts = torch.zeros(self._BINS_PER_OCTAVE * self._OCTAVES, dtype=torch.float64)

    def observe(self, rows: Tensor) -> None:
        super().observe(rows)
        # The bins are logarithmic, so they need no range in advance. Zeros fall outside, and are exact anyway.
        half = self._OCTAVES // 2
        self._counts += rows.abs().log2().clamp(-half - 1, half).histc(len(self._counts), -half, half)

    def range(self) -> tuple[Tensor, Tensor]:
        low, high = super().range()
        tops = 2 ** (
            (torch.arange(len(self._counts), dtype=torch.float64) + 1) / self._BINS_PER_OCTAVE - self._OCTAVES // 2
        )
        step = tops / (255 if low.min() >= 0 else 127)
        clipping = (tops[None] - tops[:, None]).clamp(min=0).square() @ self._counts
        limit = tops[(clipping + self._counts.cumsum(0) * step.square() / 12).argmin()].item()
        return low.clamp(-limit, limit), high.clamp(-limit, limit)


OBSERVERS = {"min_max": MinMax, "moving_average": MovingAverage, "histogram": Histogram}


class Watched(NamedTuple):
    observer: MinMax
    weight_shape: tuple[int, ...]
    is_linear: bool
    is_head: bool


class Moments(NamedTuple):
    total: Tensor  # of each input row's outer product with itself
    weights: Sequence[Tensor]


class Observations:
    """Each layer's observer, in the order in which the layers first ran."""

    def __init__(self, observer: str, wants_moments: bool = False, wants_rows: bool = False) -> None:
        self.wants_moments, self.wants_rows = wants_moments, wants_rows
        self.moments: dict[tuple[str, ...], Moments] = {}  # by the paths of the layers that share the input
        self.rows: dict[tuple[str, ...], RowSample] = {}  # likewise
        self.evidence = Counter[str]()  # each layer's count of values, less what large images add
        self.products: dict[str, float] = {}  # that each layer takes for a row or a pixel of its input
        self.after_stem: set[str] = set()  # the dense convolutions that exactly one layer comes before
        self._kind = OBSERVERS[observer]
        self.layers: dict[str, Watched] = {}

    @property
    def count(self) -> int:
        return sum(layer.observer.count for layer in self.layers.values())

    def share_of_work(self, paths: Collection[str]) -> float:
        work = {path: layer.observer.count * self.products[path] for path, layer in self.layers.items()}
        return sum(work[path] for path in paths) / max(sum(work.values()), 1)

    def copy(self) -> Observations:
        """For making a recipe, which empties the tables."""
        twin = copy.copy(self)
        twin.moments, twin.rows = dict(self.moments), dict(self.rows)
        return twin

    def add_moments(self, x: Tensor, paths: Sequence[str], weights: Sequence[Tensor]) -> None:
        rows, key = x.reshape(-1, x.shape[-1]).float(), tuple(paths)
        if key not in self.moments:
            self.moments[key] = Moments(rows.new_zeros(x.shape[-1], x.shape[-1]), weights)
        if len(self.moments[key].total) == x.shape[-1]:
            self.moments[key].total.addmm_(rows.T, rows)

    def add_rows(self, x: Tensor, paths: Sequence[str]) -> None:
        if x.numel():
            if tuple(paths) not in self.rows:
                self.rows[tuple(paths)] = RowSample(x.shape[-1])
            self.rows[tuple(paths)].add(x.reshape(-1, x.shape[-1]))

    def observe(self, x: Tensor, path: str, weight_shape: tuple[int, ...], is_linear: bool, is_head: bool) -> None:
        if not x.numel():
            return
        x = x if is_linear else x.movedim(1, -1)
        rows = x.reshape(-1, x.shape[-1]).float()
        if path not in self.layers:
            self.layers[path] = Watched(self._kind(), weight_shape, is_linear, is_head)
        if self.layers[path].weight_shape != weight_shape:
            return  # another graph has a different layer under this path, which stays in fp32
        observer = self.layers[path].observer
        observer.observe(rows)
        self.evidence[path] += min(len(rows), len(x) * _MOST_PIXELS)
        if not observer.mean().isfinite().all():
            raise ValueError(f"the input of layer {path!r} holds NaN or infinity")

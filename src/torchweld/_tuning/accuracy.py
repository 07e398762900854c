"""Measures a recipe's error, and keeps the most sensitive layers in fp32 until a bound holds."""

from __future__ import annotations

import bisect
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from .._progress import counting, working
from .._quant.error import AccuracyWarning, relative_error
from .._quant.recipe import Recipe
from .._settings import Settings
from .calibration import retarget
from .samples import Sample

Metric = Callable[[Any, Any], float]
RANKING_BATCHES = 2
_CLEAR_GAIN = 0.9  # of the error


class Trials:
    """Runs one model under recipe after recipe. Its traces are kept, so a trial only fuses and packs."""

    def __init__(self, fast: nn.Module, settings: Settings, samples: Sequence[Sample], metric: Metric | None) -> None:
        self._fast, self._settings, self._samples, self._metric = fast, settings, samples, metric

    def use(self, recipe: Recipe) -> None:
        retarget(self._fast, replace(self._settings, recipe=recipe, accuracy=None))

    def _pairs(self, recipe: Recipe, samples: Sequence[Sample]) -> Iterator[tuple[object, object]]:
        self.use(recipe)
        return ((sample.reference, sample.run(self._fast)) for sample in samples)

    def relative_error(self, recipe: Recipe, batches: int | None = None) -> float:
        return relative_error(self._pairs(recipe, self._samples[:batches]))

    def score(self, recipe: Recipe) -> float:
        """By the user's metric, if there is one."""
        if self._metric is None:
            return self.relative_error(recipe)
        score = statistics.fmean(float(self._metric(*pair)) for pair in self._pairs(recipe, self._samples))
        return math.inf if math.isnan(score) else score

    @property
    def is_late(self) -> bool:
        """Whether the search must end with what it has."""
        return False

    def with_bf16_if_better(self, recipe: Recipe, paths: Sequence[str]) -> Recipe:
        finer = recipe.with_precisions(dict.fromkeys(paths, "bf16"))
        with working("Trying the first layers in bf16"):
            return finer if self.score(recipe) * _CLEAR_GAIN > self.score(finer) else recipe

    def bounded(self, recipe: Recipe, bound: float) -> Recipe:
        """With every layer in fp32, if no other was found to hold."""
        if self.score(recipe) <= bound:
            return recipe
        exact = recipe.with_precisions(dict.fromkeys(recipe.precisions, "fp32"))
        lowered = {path: precision for path, precision in recipe.precisions.items() if precision != "fp32"}
        alone = {
            path: 0 if self.is_late else self.relative_error(exact.with_precisions({path: precision}), RANKING_BATCHES)
            for path, precision in counting(lowered.items(), "Finding the sensitive layers")
        }
        ranked = sorted(alone, key=lambda path: -alone[path])

        def sparing(count: int) -> Recipe:
            return recipe.with_precisions(dict.fromkeys(ranked[:count], "fp32"))

        def holds(count: int) -> bool:
            with working(f"Trying {count} of {len(ranked)} layers in fp32"):
                return not self.is_late and self.score(sparing(count)) <= bound

        # Bisection ends on a count that it has tried and found good, or on all the layers.
        return sparing(bisect.bisect_left(range(len(ranked)), True, lo=min(1, len(ranked)), key=holds))

    def warn_if_exact(self, recipe: Recipe, bound: float) -> None:
        if set(recipe.precisions.values()) == {"fp32"}:
            score = self.score(recipe)
            outcome = "holds only" if score <= bound else f"cannot be met: the error is {score:.3g} even"
            warnings.warn(f"max_error={bound:g} {outcome} with every layer in fp32", AccuracyWarning, stacklevel=4)

"""What is known of one model's error and clipping in service, and when that calls for a warning."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from .error import LARGE_ERROR, AccuracyWarning, warn_if_large

_NOTABLE = 0.01  # a level of clipping at which the error is measured
_PLAINLY_OUTSIDE = 0.1  # a share of the model's own input that needs no measurement to prove it
_FAR_WEIGHT = 32
_FEW_LEVELS = 8  # rounding is then about 3% of the values
_RISE = 1.5
_GROWTH, _SMALL_ERROR = 3, 0.04


class Figure(NamedTuple):
    error: float
    measured_on: str


class Clips(NamedTuple):
    """In the sample of one layer's input, at one call."""

    path: str
    size: int
    is_model_input: bool  # so the count is exact, and owes nothing to other int8 layers
    clipped: int = 0
    far: int = 0  # of those, beyond twice the range
    levels: float = math.inf  # the mean magnitude of the values that are not zero, where the range's greatest is 127

    @property
    def faintness(self) -> float:
        """An input that has shrunk far below its range clips nothing, but is rounded coarsely."""
        return _NOTABLE * _FEW_LEVELS / max(self.levels, 1 / _FEW_LEVELS)

    @property
    def level(self) -> float:
        """Like the clipped share, but it goes on growing as that nears one, and a few wild values count for many."""
        clipping = self.clipped / (self.size + 1 - self.clipped) + _FAR_WEIGHT * self.far / self.size
        return max(clipping, self.faintness)


class Alarm:
    """Goes off when clipping is well above any so far, and so only a few times in all."""

    def __init__(self) -> None:
        self._bars: dict[str, float] = {}

    def rises(self, clips: Sequence[Clips]) -> bool:
        if not any(
            (each.clipped or each.levels < _FEW_LEVELS) and each.level > self._bars.get(each.path, _NOTABLE)
            for each in clips
        ):
            return False
        for each in clips:
            self._bars[each.path] = max(self._bars.get(each.path, _NOTABLE), _RISE * each.level)
        return True


class Accuracy:
    """All graphs of a model share one. Threads take no lock, so a count may now and then be lost."""

    def __init__(self, usual: float | None = None) -> None:
        self.usual = usual  # the greatest error that was measured within the calibrated ranges
        self.watched_calls = self.clipped_calls = 0
        self._totals: dict[str, list[int]] = {}
        self._has_warned = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy has other tensors, and calls of its own."""
        return Accuracy, (self.usual,)

    def count(self, clips: Sequence[Clips]) -> None:
        is_notable = False
        for path, size, _, clipped, _, _ in clips:
            totals = self._totals.get(path) or self._totals.setdefault(path, [0, 0])
            totals[0] += clipped
            totals[1] += size
            is_notable |= clipped > _NOTABLE * size
        self.watched_calls += bool(clips)
        self.clipped_calls += is_notable

    def clipped_shares(self) -> dict[str, float]:
        return {path: clipped / size for path, (clipped, size) in list(self._totals.items()) if size}

    def is_outside(self, clips: Sequence[Clips], error: float | None) -> bool:
        """Some clipping is ordinary, so it must be plain in the model's input, or else show in the error."""
        if any(each.is_model_input and each.clipped > _PLAINLY_OUTSIDE * each.size + 2 for each in clips):
            return True
        limit = LARGE_ERROR if self.usual is None else max(_GROWTH * self.usual, _SMALL_ERROR)
        return error is not None and error > limit and any(each.level > _NOTABLE for each in clips)

    def warn_if_outside(self, clips: Sequence[Clips], error: float | None) -> None:
        if self._has_warned or not self.is_outside(clips, error):
            return
        self._has_warned, worst = True, max(clips, key=lambda each: each.level)
        outcome = "" if error is None else f", and the relative error was {error:.2g}"
        found = f"{worst.clipped / worst.size:.1%} of the input of layer {worst.path!r} lay beyond it"
        if worst.level == worst.faintness:
            found = f"the input of layer {worst.path!r} was only about {worst.levels / 127:.1%} of it"
        warnings.warn(
            f"the inputs have left the calibration's range: in one call {found}{outcome}. Calibrate again with the "
            "present weights, on data like this. This is said once: explain() goes on counting",
            AccuracyWarning,
            stacklevel=2,
        )

    def judge(self, known: Figure | None, error: float, clips: Sequence[Clips], first: str, call: str) -> Figure:
        """The figure to report after a measurement. `known` is the one so far for the same weights.

        `first` names the data if this is the first figure, and `call` if it is not.
        """
        if self.is_outside(clips, error):
            found = Figure(error, f"{call}, which left the calibrated ranges")
            return found if known is None or error > known.error else known
        if known is None:
            return Figure(error, first)
        if error > _RISE * known.error and any(each.level > _NOTABLE for each in clips):
            return Figure(error, f"{call}, which fitted the calibrated ranges poorly")
        return Figure(error, call) if error > _GROWTH * known.error else known

    def note_first(self, figure: Figure, clips: Sequence[Clips]) -> None:
        """A large error draws a warning, unless the user knows of one much like it."""
        if self.is_outside(clips, figure.error):
            return
        usual, self.usual = self.usual or 0.0, max(self.usual or 0.0, figure.error)
        if usual <= LARGE_ERROR or figure.error > 2 * usual:
            warn_if_large(figure.error, f"on {figure.measured_on}")


def call_of(name: str, inputs: Sequence[object]) -> str:
    shapes = ["x".join(map(str, x.shape)) or "a scalar" for x in inputs if hasattr(x, "shape")]
    listed = ", ".join(shapes[:3] + ["..."] * (len(shapes) > 3))
    return f"call of {name} ({listed})" if shapes else f"call of {name}"

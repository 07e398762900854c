"""Keeps the measured error of lower precision true, by asking for an eager run when weights or inputs have moved."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from .. import _torch
from .._plan.plan import Plan
from .._plan.running import plain_torch
from .._quant.accuracy import Accuracy, Alarm, Figure, call_of
from .._quant.error import relative_error
from .guards.weights import WeightGuard
from .variant import Variant

# By each tensor's id, so as to keep none alive. Each changes when the tensor's values do.
Stamps: TypeAlias = Mapping[int, Hashable]

_FREE_RUNS = 8  # eager runs in a row, for weights that change before every call
_CALLS_PER_RUN = 128  # after those


def stamps_of(tensors: Iterable[torch.Tensor]) -> Stamps:
    held = list(tensors)
    if not held:  # as on a system without kernels, where no guard can be built
        return {}
    with plain_torch():
        stamps = WeightGuard(held, [True] * len(held)).stamps
    return {id(each): (stamp, each.shape, each.stride(), each.storage_offset()) for each, stamp in zip(held, stamps)}


def _weight_positions(variant: Variant, values: Sequence[object], inputs: int) -> list[int]:
    """Those of parameters in training too, which are no constants."""
    constant, written = set(variant.constant_positions), variant.trace.written
    is_weight = (at in constant or isinstance(value, nn.Parameter) for at, value in enumerate(values))
    return [at for at, holds in enumerate(is_weight) if holds and at >= inputs and at not in written]


class _Versions(NamedTuple):
    """A write to a weight that kernels read in place makes no new WeightGuard, but shows here."""

    of_constants: list[int]
    others: list[int]  # positions
    of_others: list[int]


class ErrorMeter:
    """Of one function under one set of settings."""

    def __init__(self, accuracy: Accuracy, name: str) -> None:
        self.figure: Figure | None = None
        self.stamps: Stamps = {}  # of the weights that the figure belongs to
        self._accuracy, self._name = accuracy, name
        self._alarm, self._wants_next = Alarm(), False
        self._seen: weakref.WeakKeyDictionary[WeightGuard, _Versions] = weakref.WeakKeyDictionary()
        self._credit = float(_FREE_RUNS)
        self._calls, self._calls_before = 0, 0  # with the present weights, and with the last
        self._ran_unmeasured = False

    def is_current(self, variant: Variant, weights: WeightGuard, values: Sequence[object], inputs: int) -> bool:
        self._notice(variant, weights, values, inputs)
        return self.figure is not None and not self._wants_next

    def wants_eager(
        self, variant: Variant, weights: WeightGuard, values: Sequence[object], inputs: int, learns: bool
    ) -> bool:
        """Before a call. One that `learns` is a training step, which is never run twice for this."""
        if self.is_current(variant, weights, values, inputs):
            return False
        self._calls += 1
        self._credit = min(self._credit + 1 / _CALLS_PER_RUN, _FREE_RUNS)
        # Weights that outlast the last ones may have come to rest.
        if not learns and (self._wants_next or self._credit >= 1 or self._calls == self._calls_before + 1):
            self._credit, self._wants_next = self._credit - (self._credit >= 1), False
            return True
        self._ran_unmeasured = True
        return False

    def wants_repeat(self, variant: Variant, plan: Plan) -> bool:
        """After a call. If it wrote or drew something it cannot be repeated, and the next is measured instead."""
        clips = plan.clip_counter.take() if plan.clip_counter else ()
        if not clips:
            return False
        is_known = self.figure is not None
        rises = is_known and self._alarm.rises(clips)
        if rises and not (variant.trace.written or variant.trace.is_random):
            return True
        self._wants_next |= rises
        self._accuracy.count(clips)
        if rises or not is_known:
            self._accuracy.warn_if_outside(clips, None)
        return False

    def measure(
        self,
        variant: Variant,
        weights: WeightGuard,
        plan: Plan,
        values: Sequence[Any],
        inputs: int,
        pair: tuple[Sequence[object], Sequence[object]],
    ) -> None:
        """`pair` has eager's results and the plan's."""
        self._notice(variant, weights, values, inputs)
        clips = plan.clip_counter.take() if plan.clip_counter else []
        if not any(leaf.numel() for leaf in pair[0] if isinstance(leaf, torch.Tensor)):
            return  # an empty batch says nothing
        known, error, call = self.figure, relative_error([pair]), call_of(self._name, values[:inputs])
        if known is None:
            self.stamps = stamps_of(values[at] for at in _weight_positions(variant, values, inputs))
            self._calls += not self._calls
        first = f"{'a' if self._ran_unmeasured else 'the first'} {call} with the present weights"
        self.figure = figure = self._accuracy.judge(known, error, clips, first, f"a {call}")
        self._alarm.rises(clips)
        self._accuracy.count(clips)
        self._accuracy.warn_if_outside(clips, error)
        if known is None:
            self._accuracy.note_first(figure, clips)

    def _forget(self) -> None:
        """The weights have changed."""
        self.figure, self.stamps, self._alarm, self._ran_unmeasured = None, {}, Alarm(), False
        self._calls, self._calls_before = 0, self._calls

    def figure_for(self, now: Stamps) -> Figure | None:
        """`now` lacks the tensors that have left the model."""
        self._credit = _FREE_RUNS  # whoever reads the figure between changes wants it measured
        figure, stamps = self.figure, self.stamps
        if any(now.get(key, stamp) != stamp for key, stamp in stamps.items()):
            self._forget()
            return None
        return figure if now.keys() >= stamps.keys() else None

    def _notice(self, variant: Variant, weights: WeightGuard, values: Sequence[Any], inputs: int) -> None:
        seen, versions = self._seen.get(weights), weights.versions
        is_same = seen and (seen.of_constants is versions or seen.of_constants == versions)
        if seen and is_same and _versions(values, seen.others) == seen.of_others:
            return
        positions, stamps = _weight_positions(variant, values, inputs), self.stamps
        others = [at for at in set(positions) - set(variant.constant_positions) if not values[at].is_inference()]
        self._seen[weights] = _Versions(versions, others, _versions(values, others))
        shared = (values[at] for at in positions if id(values[at]) in stamps)
        if self.figure is None or any(stamps[key] != stamp for key, stamp in stamps_of(shared).items()):
            self._forget()


def _versions(values: Sequence[Any], positions: Sequence[int]) -> list[int]:
    return [_torch.version_of(values[at]) for at in positions]

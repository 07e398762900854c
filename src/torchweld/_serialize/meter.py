"""The measured error of a loaded model. Its weights never change, and its graph in ATen stands for eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._capture.trace import Trace
from .._frontend.error_meter import Stamps
from .._ir.graph import nodes_of
from .._ir.sizes import SizeValues
from .._ir.stored import STORED
from .._plan.plan import Plan
from .._plan.running import plain_torch
from .._quant.accuracy import Accuracy, Alarm, Figure, call_of
from .._quant.error import relative_error
from .interpreter import Interpreter


class LoadedMeter:
    """Of one trace."""

    def __init__(self, accuracy: Accuracy, traced: Trace, inputs: int, name: str, saved: Figure | None) -> None:
        self.figure, self._accuracy, self._trace, self._inputs, self._name = saved, accuracy, traced, inputs, name
        # Against rounded weights, a figure shows what clipping does, but not what the rounding did.
        self._is_rounded = bool(nodes_of(traced.graph, *STORED))
        self._alarm, self._wants_next = Alarm(), saved is None and not traced.is_random and not self._is_rounded

    @property
    def stamps(self) -> Stamps:
        return {}

    def figure_for(self, now: Stamps) -> Figure | None:
        return self.figure

    def before(self, plan: Plan, values: Sequence[object], reference: Callable[[SizeValues], Interpreter]) -> None:
        if self._wants_next:
            self._wants_next = False
            self._measure(plan, values, reference)

    def after(self, plan: Plan, values: Sequence[object], reference: Callable[[SizeValues], Interpreter]) -> None:
        """A call that wrote to its values cannot be repeated, so the next is measured. One that draws never is."""
        clips = plan.clip_counter.take() if plan.clip_counter else ()
        self._accuracy.count(clips)
        if not self._alarm.rises(clips):
            return
        if self._trace.written or self._trace.is_random:
            self._wants_next = not self._trace.is_random
            self._accuracy.warn_if_outside(clips, None)
        else:
            self._measure(plan, values, reference)

    def _measure(self, plan: Plan, values: Sequence[object], reference: Callable[[SizeValues], Interpreter]) -> None:
        """Neither run changes a tensor: what a call writes is among their first results."""
        skipped = len(self._trace.written)
        with plain_torch():
            got = plan.run(values)[skipped:]
            error = relative_error([(reference(plan.sizes).run(values)[skipped:], got)])
        clips = plan.clip_counter.take() if plan.clip_counter else []
        known, call = self.figure, call_of(self._name, values[: self._inputs])
        call += " against the file's rounded weights" * self._is_rounded
        self.figure = figure = self._accuracy.judge(known, error, clips, f"the first {call}", f"a {call}")
        self._alarm.rises(clips)
        self._accuracy.warn_if_outside(clips, error)
        if known is None:
            self._accuracy.note_first(figure, clips)

"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult

from . import page, terminal
from .step import Step

_SCREEN = 100  # columns


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1e3 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What ran where, and why. It prints as a summary of one screen, and shows charts in a notebook."""

    steps: list[Step]
    isa: str
    error: float | None = None  # relative L2 of lower precision, with the present weights
    measured_on: str = ""  # the data that gave `error`
    # For each int8 layer whose calibrated range is watched, the share of its input that was clipped in service.
    clipping: dict[str, float] = dataclasses.field(default_factory=dict)
    clipped_calls: int = 0  # that clipped over 1% of such an input
    watched_calls: int = 0
    captures: int = 0
    # The seconds spent on "capturing", "planning", "compiling" and "packing". The steps' times leave them out.
    preparation: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def fallbacks(self) -> list[Step]:
        """The steps that ran in ATen."""
        return [step for step in self.steps if step.engine == "aten"]

    @property
    def native_share(self) -> float:
        """The share of the model's time that generated kernels took, from 0 to 1.

        The code of `generate` or `encode` around the model, whose engine is "python", is not the model's time.
        """
        own = sum(step.share for step in self.steps if step.engine != "python")
        native = sum(step.share for step in self.steps if step.engine == "native")
        return native / own if own else 0.0

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for JSON."""
        return {
            "isa": self.isa,
            "error": self.error,
            "measured_on": self.measured_on,
            "clipping": dict(self.clipping),
            "clipped_calls": self.clipped_calls,
            "watched_calls": self.watched_calls,
            "captures": self.captures,
            "preparation": dict(self.preparation),
            "native_share": self.native_share,
            "steps": [dataclasses.asdict(step) for step in self.steps],
            "fallbacks": [dataclasses.asdict(step) for step in self.fallbacks],
        }

    def _verdict(self) -> str:
        if not self.steps:
            return "Nothing has run yet: call the model, then explain it."
        left = f"{len(self.fallbacks)} fell back to ATen or Python" if self.fallbacks else "none fell back"
        share = f"{self.native_share:.1%} of the model's time"
        return f"Generated kernels ({self.isa}) took {share}.\nOf {len(self.steps)} steps, {left}."

    def _notes(self) -> Iterator[str]:
        if self.steps:
            work = ", ".join(f"{kind} {_duration(seconds)}" for kind, seconds in self.preparation.items())
            yield f"The steps took {_duration(sum(each.seconds for each in self.steps))}. Captures: {self.captures}."
            yield from [f"Besides: {work}."] if work else []
        if self.error is not None:
            yield f"Measured error of lower precision: {self.error:.2g}, on {self.measured_on}."
        if self.clipping:
            path, share = max(self.clipping.items(), key=lambda each: each[1])
            most = f" Most clipped: {100 * share:.3g}% of the input of {path or '(model)'}." if share else ""
            yield f"{self.clipped_calls} of {self.watched_calls} calls clipped over 1% of a layer's input.{most}"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield terminal.summary(self._verdict(), self.steps, list(self._notes()), options.max_width)

    def __repr__(self) -> str:
        return terminal.as_text(self, min(shutil.get_terminal_size((_SCREEN, 0)).columns, _SCREEN))

    def table(self) -> str:
        """Every step, in the order in which they ran."""
        return terminal.as_text(terminal.table(self.steps), terminal.TABLE_WIDTH)

    def to_html(self, title: str = "torchweld's report") -> str:
        """A whole page with charts, which needs no other file and runs no script."""
        return page.whole(title, self._repr_html_())

    def _repr_html_(self) -> str:
        return page.fragment(self._verdict(), self.steps, list(self._notes()))

"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True, kw_only=True)
class Step:
    """One fused operator, or one stretch of Python. Its time is summed over the calls so far."""

    module: str
    operators: tuple[str, ...]
    engine: str
    precision: str
    shape: tuple[int, ...]
    seconds: float
    share: float
    reason: str  # why it runs in ATen or in Python, or ""
    # Of a generated step: what it reached, and this CPU's measured peak in arithmetic or memory, whichever binds.
    rate: float | None = None
    peak: float | None = None
    unit: str = ""  # "GOP/s" or "GB/s"


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What ran where, and why. It prints as a table."""

    steps: list[Step]
    isa: str
    error: float | None = None  # relative L2 of lower precision, with the present weights
    measured_on: str = ""  # the data that gave `error`
    # For each int8 layer whose calibrated range is watched, the share of its input that was clipped in service.
    clipping: dict[str, float] = dataclasses.field(default_factory=dict)
    clipped_calls: int = 0  # that clipped over 1% of such an input
    watched_calls: int = 0
    captures: int = 0

    @property
    def fallbacks(self) -> list[Step]:
        """The steps that ran in ATen."""
        return [step for step in self.steps if step.engine == "aten"]

    @property
    def native_share(self) -> float:
        """The share of the model's time that generated kernels took, from 0 to 1.

        The code of `generate` or `encode` around the model, whose engine is "python", is not the model's time.
        """
        around = sum(step.share for step in self.steps if step.engine == "python")
        native = sum(step.share for step in self.steps if step.engine == "native")
        return min(native / (1 - around), 1.0) if around < 1 else 0.0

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
            "native_share": self.native_share,
            "steps": [dataclasses.asdict(step) for step in self.steps],
            "fallbacks": [dataclasses.asdict(step) for step in self.fallbacks],
        }

    def _accuracy(self) -> Iterator[Text]:
        if self.error is not None:
            yield Text(f"Measured error of lower precision: {self.error:.2g}, on {self.measured_on}.")
        if self.clipping:
            path, share = max(self.clipping.items(), key=lambda each: each[1])
            most = f" Most clipped: {100 * share:.3g}% of the input of {path or '(model)'}." if share else ""
            yield Text(f"{self.clipped_calls} of {self.watched_calls} calls clipped over 1% of a layer's input.{most}")

    def __rich__(self) -> RenderableType:
        return Group(self._table(), *self._accuracy())

    def _table(self) -> RenderableType:
        if not self.steps:
            return Text("Nothing has run yet: call the model, then explain it.")
        summary = f"Captures: {self.captures}. {len(self.steps)} steps, {len(self.fallbacks)} in ATen. "
        summary += f"Generated kernels ({self.isa}): "
        table = Table(box=box.SIMPLE_HEAD, caption=Text(f"{summary}{self.native_share:.1%} of the model's time."))
        table.caption_justify = "left"
        for heading in ("module", "operators", "engine", "precision", "shape", "time", "rate / peak", "reason"):
            if heading != "reason" or any(step.reason for step in self.steps):
                table.add_column(
                    heading, justify="right" if heading in ("time", "rate / peak") else "left", overflow="fold"
                )
        for step in self.steps:
            cells = (
                step.module or "(model)",
                " + ".join(step.operators),
                step.engine,
                step.precision,
                "x".join(map(str, step.shape)),
                f"{step.share:.1%}",
                f"{step.rate:.0f} / {step.peak:.0f} {step.unit}" if step.unit else "",
                step.reason,
            )
            table.add_row(*map(Text, cells[: len(table.columns)]))  # as Text, a module's name is never markup
        return table

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=240, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines() if line.strip())

"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import io
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, RenderableType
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
    error: float | None = None  # relative L2 of lower precision: on the calibration data, or else on the first call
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
            "captures": self.captures,
            "native_share": self.native_share,
            "steps": [dataclasses.asdict(step) for step in self.steps],
            "fallbacks": [dataclasses.asdict(step) for step in self.fallbacks],
        }

    def __rich__(self) -> RenderableType:
        error = "" if self.error is None else f" Measured error of lower precision: {self.error:.2g}."
        if not self.steps:
            return Text(f"Nothing has run yet: call the model, then explain it.{error}")
        summary = f"Captures: {self.captures}. {len(self.steps)} steps, {len(self.fallbacks)} in ATen. "
        summary += f"Generated kernels ({self.isa}): "
        table = Table(
            box=box.SIMPLE_HEAD, caption=Text(f"{summary}{self.native_share:.1%} of the model's time.{error}")
        )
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

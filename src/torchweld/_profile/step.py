"""One row of a report."""

from __future__ import annotations

from dataclasses import dataclass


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

    def cells(self) -> tuple[str, ...]:
        """For a table: module, operators, engine, precision, shape, time, rate over peak, and reason."""
        rate = f"{self.rate:.0f} / {self.peak:.0f} {self.unit}" if self.unit else ""
        names = self.module or "(model)", " + ".join(self.operators), self.engine, self.precision
        return *names, "x".join(map(str, self.shape)), f"{self.share:.1%}", rate, self.reason

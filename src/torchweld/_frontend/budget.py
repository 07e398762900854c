"""How much capturing a module may do. It counts calls and not seconds, so that every machine decides alike."""

from __future__ import annotations

from .._backends.constants import RunInEager
from .strict import StrictMode

OVER_BUDGET = "sizes or modes keep changing, and more captures would not pay"
_SPARE_STEPS = 16
_MOST_CREDIT = 32.0  # in captures
_CALLS_PER_CAPTURE = 256  # about as many compiled calls as save the time of one capture


class Budget:
    """Captures spend it, and compiled calls earn it back. Threads may miscount a little, which does no harm."""

    def __init__(self, most: float | None = None) -> None:
        self.calls = 0  # compiled ones, since the last capture
        self._credit = self._most = most or _MOST_CREDIT
        self._refusals, self._patience = 0, _CALLS_PER_CAPTURE

    def permits(self) -> bool:
        """With no credit, a capture is still permitted ever more seldom, since the calls may have come to rest."""
        if self._balance() >= 1:
            return True
        self._refusals += 1
        if self._refusals <= self._patience:
            return False
        self._refusals, self._patience = 0, 2 * self._patience
        return True

    def spend(self, captures: float = 1) -> None:
        """A capture costs double if nothing was reused since the last one."""
        balance = self._balance()
        if balance == self._most:
            self._refusals, self._patience = 0, _CALLS_PER_CAPTURE
        self._credit, self.calls = max(balance - captures * (1 if self.calls else 2), 0.0), 0

    def _balance(self) -> float:
        return min(self._credit + self.calls / _CALLS_PER_CAPTURE, self._most)


class StepBudget:
    """For the traces of training steps. Each forward trace pays for one, and there are a few to spare."""

    def __init__(self, strict_mode: StrictMode) -> None:
        self.left = _SPARE_STEPS
        self._strict_mode = strict_mode

    def count_capture(self, name: str, cause: str) -> None:
        if self.left <= 0:
            raise RunInEager(OVER_BUDGET)
        self._strict_mode.count_capture(name, cause)
        self.left -= 1

    def permit_fallback(self, reason: str) -> None:
        self._strict_mode.permit_fallback(reason)

"""What every capture and every fallback passes through, to be counted or, in a strict model, refused."""

from __future__ import annotations

import logging

_log = logging.getLogger("torchweld")


class StrictError(RuntimeError):
    """A call needs a capture or a fallback, and `warmup(..., strict=True)` has forbidden both."""


class StrictMode:
    def __init__(self) -> None:
        self.is_strict = False
        self.is_warming_up = False
        self.captures = 0
        self.put_off = 0  # calls that ran in eager, and left what compiling there is to the next one

    def permit_capture(self, name: str, cause: str) -> None:
        if self.is_strict:
            raise StrictError(f"{name} needs a new capture ({cause}): add such a call to the examples of warmup")

    def count_capture(self, name: str, cause: str) -> None:
        self.permit_capture(name, cause)
        self.captures += 1
        _log.info("tracing %s: %s", name, cause)

    def permit_fallback(self, reason: str) -> None:
        if self.is_strict:
            raise StrictError(f"a strict model may not run outside generated kernels ({reason})")

"""The calls that are left to Python and ATen: why, and for how long."""

from __future__ import annotations

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from .. import _torch
from .._codegen.isa import Isa, select_isa
from .._torch import DeviceContext
from .strict import StrictMode

_Result = TypeVar("_Result")


class _Thread(threading.local):
    in_python_run = False
    inner_seconds = 0.0  # spent in other timings since the innermost Python run began
    all_eager = False  # submodules must not compile either


thread = _Thread()


class PythonRuns:
    def __init__(self, strict_mode: StrictMode) -> None:
        self._strict_mode = strict_mode
        self.seconds: Counter[str] = Counter()

    def add_time(self, reason: str, seconds: float) -> None:
        """For a call that has run already."""
        self._strict_mode.permit_fallback(reason)
        self.seconds[reason] += seconds  # type: ignore[assignment]

    def run(
        self,
        reason: str,
        function: Callable[..., _Result],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        all_eager: bool = False,
        may_be_bad: bool = False,
    ) -> _Result:
        """Records the call's time under the reason, less what compiled graphs and other runs inside it record.

        If the input `may_be_bad`, a strict model runs it too, so that eager's error comes before its own.
        """
        if not may_be_bad:
            self._strict_mode.permit_fallback(reason)
        outer, was_eager, was_in_run = thread.inner_seconds, thread.all_eager, thread.in_python_run
        thread.inner_seconds, thread.all_eager, thread.in_python_run = 0.0, all_eager or was_eager, True
        started = time.perf_counter()
        try:
            result = function(*args, **kwargs)
            if may_be_bad:
                self._strict_mode.permit_fallback(reason)
            self.seconds[reason] += time.perf_counter() - started - thread.inner_seconds  # type: ignore[assignment]
            return result
        finally:
            thread.inner_seconds, thread.all_eager = outer + time.perf_counter() - started, was_eager
            thread.in_python_run = was_in_run


def timed(function: Callable[..., _Result], *args: object) -> _Result:
    """Runs a compiled call, whose time its plan records."""
    started = time.perf_counter()
    result = function(*args)
    thread.inner_seconds += time.perf_counter() - started
    return result


def is_transformed() -> bool:
    """Whether something is watching torch's operators, such as vmap or a tracer. Kernels would run behind its back."""
    return (
        _torch.count_dispatch_modes() > 0
        or _torch.are_transforms_active()
        or (_torch.count_function_modes() > 0 and _has_function_mode())
        or _torch.is_jit_tracing()
        or _torch.is_in_forward_ad()
    )


def _has_function_mode() -> bool:
    """`torch.device("cpu")` is such a mode too, and changes nothing."""
    modes = _torch.current_function_modes()
    return any(type(mode) is not DeviceContext or mode.device.type != "cpu" for mode in modes)


NO_ISA = "this CPU has no instruction set that torchweld generates code for"
TRANSFORMED = "a transform or a tracer is watching the operators"


def isa_or_warn() -> Isa | None:
    isa = select_isa()
    if isa is None and not _warned:
        _warned.append(True)
        warnings.warn(
            f"{NO_ISA} (it needs Linux or Windows, with AVX2 or NEON), so models run in ATen",
            RuntimeWarning,
            stacklevel=3,
        )
    return isa


_warned: list[bool] = []

"""The state of the process while a function is traced, and the effects on it that no operator shows."""

from __future__ import annotations

import builtins
import logging
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.modules import activation

from .errors import Uncapturable
from .generality import choosing_freely, deciding_flags, ignoring_idle_length_checks, keeping_shape, matching_sizes
from .symbols import FakeTensor

_EFFECTS = ((builtins, "print"), (torch, "manual_seed"), (torch, "set_rng_state"), (torch.random, "manual_seed"))
_NUMBERS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_thread = threading.local()


def is_tracing() -> bool:
    return getattr(_thread, "tracing", False)


@contextmanager
def _replaced(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        namespace.update(before) if before else namespace.pop(name)


def _while_tracing(owner: Any, name: str, stand_in: Callable[[], Any]) -> Any:
    """Other threads still get the real function."""
    real = getattr(owner, name)
    return _replaced(vars(owner), name, lambda *args, **kwargs: stand_in() if is_tracing() else real(*args, **kwargs))


def _wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Any:
    return _replaced(vars(owner), name, wrap(getattr(owner, name)))


@contextmanager
def _method_wrapped(kind: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    real, is_own = getattr(kind, name), name in vars(kind)
    setattr(kind, name, wrap(real))
    try:
        yield
    finally:
        setattr(kind, name, real) if is_own else delattr(kind, name)


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A trace switches torch's modes thousands of times, and Ctrl-C amid a switch would leave one on.

    So it takes effect when the trace ends. A second one does not wait.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending: list[Any] = []

    def defer(*arguments: Any) -> None:
        if pending:
            handler(*pending.pop())
        else:
            pending.append(arguments)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending.pop())


def _as_if_compiling() -> Any:
    if hasattr(torch.compiler, "_is_compiling_flag"):
        return _replaced(vars(torch.compiler), "_is_compiling_flag", True)
    return torch.compiler._compile_session_context()  # type: ignore[attr-defined]  # newer torch keeps it by thread


@contextmanager
def tracing() -> Iterator[None]:
    # Dynamo switches the same settings of the whole process. Importing it is slow and patches torch, so that waits.
    from torch._dynamo.convert_frame import compile_lock

    autocast_cached, grad = torch.is_autocast_cache_enabled(), torch.is_grad_enabled()
    effects: list[str] = []
    with compile_lock, _interrupt_deferred(), ExitStack() as stack:
        for context in (
            _replaced(vars(_thread), "tracing", True),
            # Fake tensors log an error before they raise it.
            _replaced(vars(logging.getLogger(FakeTensor.__module__)), "disabled", True),
            # Libraries skip their checks on values while "compiling".
            _as_if_compiling(),
            # Or MultiheadAttention would be one opaque operator.
            _while_tracing(activation, "_is_make_fx_tracing", lambda: True),
            *(_while_tracing(owner, name, lambda name=name: effects.append(name)) for owner, name in _EFFECTS),  # type: ignore[misc]
            _wrapped(torch._C, "_select_conv_backend", choosing_freely),
            _wrapped(
                torch.nn.functional, "scaled_dot_product_attention", lambda real: matching_sizes(deciding_flags(real))
            ),
            _method_wrapped(torch.SymBool, "__bool__", ignoring_idle_length_checks),
            _method_wrapped(FakeTensor, "reshape", keeping_shape),
            _no_python_randomness(),
        ):
            stack.enter_context(context)
        # Dynamo would give up for good on any function that it met under the tracer, such as torch.cond.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.set_autocast_cache_enabled, autocast_cached)
        torch.set_autocast_cache_enabled(False)
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            yield
            effects += ["set_grad_enabled"] * (torch.is_grad_enabled() != grad)
    if effects:
        raise Uncapturable(f"the model calls {effects[0]}")


@contextmanager
def _no_python_randomness() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:  # a trace that fails has drawn too
        drew = random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy))
        if drew:
            random.setstate(python)
            np.random.set_state(numpy)
    if drew:
        raise Uncapturable("the model draws random numbers outside torch")


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(value, kinds) or (type(value) in _NUMBERS and isinstance(_NUMBERS[type(value)], kinds))


@contextmanager
def sizes_are_ints(functions: Iterable[Any]) -> Iterator[None]:
    """Makes `isinstance(size, int)` true of a symbolic size in these functions, as it is of a real one."""
    with ExitStack() as stack:
        for function in functions:
            if "isinstance" not in function.__globals__:
                stack.enter_context(_replaced(function.__globals__, "isinstance", _isinstance))
        yield

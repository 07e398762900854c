"""The thread's state while it traces a function."""

from __future__ import annotations

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .. import _torch
from .errors import NeedsPython
from .patches import is_tracing, patched_torch
from .symbols import FakeTensor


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

    def defer(*arguments: object) -> None:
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


@contextmanager
def unfollowed() -> Iterator[None]:
    """Pauses torchweld's own trace function, which halves Python's speed. A debugger's is left alone."""
    follower = sys.gettrace()
    is_ours = follower is not None and getattr(follower, "__module__", "").startswith("torchweld.")
    if is_ours:
        sys.settrace(None)
    try:
        yield
    finally:
        if is_ours:
            sys.settrace(follower)


def _from_other_threads(record: logging.LogRecord) -> bool:
    return not is_tracing()


@contextmanager
def tracing() -> Iterator[None]:
    compile_lock = _torch.dynamo().convert_frame.compile_lock  # Dynamo must not read the patches
    grad = torch.is_grad_enabled()
    with compile_lock, _interrupt_deferred(), patched_torch(), ExitStack() as stack:
        # Fake tensors log an error before they raise it.
        log = logging.getLogger(FakeTensor.__module__)
        log.addFilter(_from_other_threads)
        stack.callback(log.removeFilter, _from_other_threads)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            yield
            if torch.is_grad_enabled() != grad:
                raise NeedsPython("the model leaves gradients switched on or off")

"""Hands a forward that has no graph of its own to Dynamo, and keeps Dynamo's compiling from reaching other threads."""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .. import _torch
from .._backends.generators import may_rewind_generator
from .._integrations import transformers
from .._progress import CAPTURING, Spent, working
from .python_runs import timed

_SETTINGS = {
    "suppress_errors": True,  # Dynamo meets bad input on fake tensors, and must then run that frame in Python
    "use_numpy_random_stream": True,  # and not torch's generator
    "rewrite_assert_with_torch_assert": False,  # which raises another type
}


class _Thread(threading.local):
    is_compiling = False
    skips_setstate = False  # once


_thread = _Thread()


@functools.cache
def _spare_other_threads() -> None:
    """Around each frame, Dynamo sets the process's "is compiling" flag, and rewinds the generators of all threads."""
    session, set_rng_state, setstate = _torch.COMPILE_SESSION.get(), torch.random.set_rng_state, random.setstate

    @functools.wraps(set_rng_state)
    def set_torchs_state(new_state: torch.Tensor) -> None:
        if not _thread.is_compiling or may_rewind_generator():
            set_rng_state(new_state)

    @functools.wraps(setstate)
    def set_pythons_state(state: Any) -> None:
        is_skipped, _thread.skips_setstate = _thread.skips_setstate, False
        if not is_skipped:
            setstate(state)

    _torch.COMPILE_SESSION.set(lambda: nullcontext() if _thread.is_compiling else session())
    vars(torch.random)["set_rng_state"], vars(random)["setstate"] = set_torchs_state, set_pythons_state


@functools.cache
def _noting_compiles(callback_class: Any) -> type:
    class Callback(callback_class):
        def __call__(self, *args: Any) -> Any:
            was_compiling, _thread.is_compiling = _thread.is_compiling, True
            try:
                with working("Capturing through Dynamo", CAPTURING, self.spent):
                    result = timed(super().__call__, *args)
            finally:
                _thread.is_compiling = was_compiling
            _thread.skips_setstate = not may_rewind_generator()  # which Dynamo's C++ calls next
            return result

    return Callback


def under_dynamo(forward: Callable[..., Any], backend: Callable[..., Any], spent: Spent) -> Callable[..., Any]:
    transformers.keep_collector_by_thread()
    _spare_other_threads()
    # Without isolation, all models of one library would share Dynamo's small limit on recompiles.
    context: Any = _torch.dynamo().optimize(backend, isolate_recompiles=True)
    if hasattr(context, "callback"):  # unless the user has switched Dynamo off
        context.callback.__class__ = _noting_compiles(context.callback.__class__)
        context.callback.spent = spent
    compiled = context(forward)

    def call(*args: object, **kwargs: object) -> Any:
        try:
            with _torch.dynamo().config.patch(_SETTINGS):
                return compiled(*args, **kwargs)
        finally:
            _thread.skips_setstate = False

    return call

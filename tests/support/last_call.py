"""Counts the native runs of each model's latest call. `explain` cannot tell, since it sums over all calls."""

import contextlib
import itertools
import threading
import weakref
from dataclasses import dataclass, field

import pytest

from torchweld._frontend.forward import Forward
from torchweld._runtime.program import Program
from torchweld._serialize.loading import LoadedForward

_clock = itertools.count()
_latest = weakref.WeakKeyDictionary()


@dataclass
class _Call:
    began: int = field(default_factory=_clock.__next__)
    native_runs: int = 0


class _Thread(threading.local):
    depth = 0
    call = _Call()  # a backward pass counts toward the call before it


_thread = _Thread()


def _outermost(method, module_of):
    def counted(owner, *args, **kwargs):
        if not _thread.depth:
            _thread.call = _latest[module_of(owner)] = _Call()
        _thread.depth += 1
        try:
            return method(owner, *args, **kwargs)
        finally:
            _thread.depth -= 1

    return counted


@contextlib.contextmanager
def recording():
    from torch._dynamo import OptimizedModule

    run_launches = Program._run_launches

    def counted(*args):
        run_launches(*args)
        _thread.call.native_runs += 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "_run_launches", counted)
        patch.setattr(OptimizedModule, "__call__", _outermost(OptimizedModule.__call__, lambda module: module))
        for kind in (Forward, LoadedForward):
            patch.setattr(kind, "_route", _outermost(kind._route, lambda forward: forward.module))
        yield


def native_runs(model):
    """In the latest call of the model or of one of its parts."""
    calls = [_latest[module] for module in model.modules() if module in _latest]
    assert calls, "the model has not been called"
    return max(calls, key=lambda call: call.began).native_runs

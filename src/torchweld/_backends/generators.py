"""Lets one thread draw from a generator of its own, where operators would take torch's, which all threads share."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .. import _torch
from .._capture import operators
from .._runtime.forks import new_lock
from .._torch import OpOverload, TorchDispatchMode

T = TypeVar("T")


class _Thread(threading.local):
    generator = torch.default_generator


_thread = _Thread()
_advancing = functools.cache(new_lock)


def may_rewind_generator() -> bool:
    """All threads share torch's generator, and another would draw the same numbers twice."""
    # Any progress bar leaves tqdm's monitor behind, which draws nothing.
    return sum(not type(thread).__module__.startswith("tqdm.") for thread in threading.enumerate()) == 1


def current_generator() -> torch.Generator:
    return _thread.generator


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    outer, _thread.generator = _thread.generator, generator
    try:
        yield
    finally:
        _thread.generator = outer


def with_repeatable_draws(run: Callable[[], T]) -> T:
    """Runs a plan so that no other thread's draws come between its own. If it raises, it has drawn nothing.

    `run` must have no effects: if another thread takes the same numbers meanwhile, it runs again from a new seed.
    """
    if _thread.generator is not torch.default_generator:
        return run()
    before = torch.get_rng_state()
    own = torch.Generator().set_state(before)
    with _drawing_from(own):
        result = run()
    with _advancing():
        if torch.equal(torch.get_rng_state(), before):
            torch.set_rng_state(own.get_state())
            return result
        own.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
    del result
    with _drawing_from(own):
        return run()


@contextmanager
def drawing_again(state: torch.Tensor) -> Iterator[None]:
    """Gives plans the numbers that followed this state. Eager's operators also need `EagerDraws`."""
    with _drawing_from(torch.Generator().set_state(state)):
        yield


def _names(op: OpOverload) -> list[str]:
    return [argument.name for argument in _torch.schema_of(op).arguments]


@functools.cache
def _taking_generator(op: OpOverload) -> OpOverload | None:
    overloads = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    wanted = {(each.name, str(each.type)) for each in _torch.schema_of(op).arguments if each.name != "generator"}
    for overload in overloads:
        others = {
            (each.name, str(each.type)) for each in _torch.schema_of(overload).arguments if each.name != "generator"
        }
        if others == wanted and "generator" in _names(overload):
            return overload
    return None


def call(op: Any, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    """Any operator. A random one draws from this thread's generator, unless it was given another."""
    own = _thread.generator
    if own is torch.default_generator or not isinstance(op, OpOverload):
        return op(*args, **kwargs)
    arguments = operators.bound_arguments(op, args, kwargs)
    if not operators.is_random(op, arguments) or arguments.get("generator") is not None:
        return op(*args, **kwargs)
    overload = _taking_generator(op)
    if overload and "generator" not in _names(overload)[: len(args)]:
        return overload(*args, **{**kwargs, "generator": own})
    with torch.random.fork_rng([]):  # the operator knows only torch's generator
        torch.set_rng_state(own.get_state())
        result = op(*args, **kwargs)
        own.set_state(torch.get_rng_state())
    return result


class EagerDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return call(func, args, kwargs or {})

"""What must be patched in torch while a function is traced. Every patch acts on the tracing thread alone."""

from __future__ import annotations

import builtins
import dis
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

from .. import _torch
from .._integrations import transformers
from .generality import choosing_freely, deciding_flags, keeping_shape, matching_sizes
from .size_arithmetic import OPERATIONS, QUESTIONS, answering_constants, remembering
from .symbols import SYMBOLIC, FakeTensor

ABSENT = object()
_NUMBERS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_KNOW_OF_TRACING = ("torch", "torchweld", "sympy", transformers.PACKAGE)
_REPLACED = "_torchweld_replaced"


class _Thread(threading.local):
    is_tracing = False


tracing_thread = _Thread()


def is_tracing() -> bool:
    return tracing_thread.is_tracing


def unpatched(value: object) -> Any:
    """What stood in the place of this value before a patch, so that no guard takes a patch for a change."""
    return vars(value).get(_REPLACED, value) if type(value) is type(unpatched) else value


@contextmanager
def _patched(owner: object, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    """`replace` gets the real function, and gives the tracing thread's."""
    real, own = getattr(owner, name), vars(owner).get(name, ABSENT)
    replacement = replace(real)

    def by_thread(*args: object, **kwargs: object) -> Any:
        return (replacement if tracing_thread.is_tracing else real)(*args, **kwargs)

    vars(by_thread)[_REPLACED] = own
    setattr(owner, name, by_thread)
    try:
        yield
    finally:
        if own is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _caller_knows_of_tracing() -> bool:
    """Of the code that called the patched function."""
    return sys._getframe(3).f_globals.get("__name__", "").partition(".")[0] in _KNOW_OF_TRACING


def _for_libraries(is_compiling: Callable[[], bool]) -> Callable[[], bool]:
    """Libraries skip their checks on values while "compiling". The user's code must take eager's path."""
    return lambda: _caller_knows_of_tracing()


def _is_an_assertions_message(frame: types.FrameType) -> bool:
    """Whether the frame's next call is `torch._assert`, whose message is made even if nothing is wrong."""
    instructions = list(dis.get_instructions(frame.f_code))
    call = next((each for each in instructions if each.offset > frame.f_lasti and each.opname == "CALL"), None)
    starts = [each.positions[::2] for each in instructions if each.argval == "_assert" and each.positions]
    return call is not None and call.positions is not None and call.positions[::2] in starts


def _spelling_out(text_of: Callable[..., str]) -> Callable[..., str]:
    """The text of a size is that of its value, to which the trace is then tied."""

    def text(size: torch.SymInt, *specification: str) -> str:
        if _caller_knows_of_tracing() or _is_an_assertions_message(sys._getframe(2)):
            return text_of(size, *specification)
        return format(type(_NUMBERS[type(size)])(size), *specification)

    return text


@contextmanager
def patched_torch() -> Iterator[None]:
    """The caller holds a lock, so that one thread at a time patches."""
    patches: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (torch.compiler, "is_compiling", _for_libraries),
        # Or MultiheadAttention would be one opaque operator.
        (*_torch.IS_MAKE_FX_TRACING, lambda real: lambda: True),
        (*_torch.SELECT_CONV_BACKEND, choosing_freely),
        (torch.nn.functional, "scaled_dot_product_attention", lambda real: matching_sizes(deciding_flags(real))),
        (FakeTensor, "reshape", keeping_shape),
        *((kind, name, _spelling_out) for kind in SYMBOLIC for name in ("__repr__", "__format__")),
        *((SymNode, name, remembering) for name in OPERATIONS),
        *((SymNode, name, answering_constants) for name in QUESTIONS),
    ]
    transformers.keep_collector_by_thread()
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(_patched(*patch))
        stack.callback(setattr, tracing_thread, "is_tracing", tracing_thread.is_tracing)
        tracing_thread.is_tracing = True
        yield


def _isinstance(value: Any, kinds: Any) -> bool:
    is_size = tracing_thread.is_tracing and type(value) in _NUMBERS
    return builtins.isinstance(_NUMBERS[type(value)] if is_size else value, kinds)


def _len(value: Any) -> Any:
    is_fake = tracing_thread.is_tracing and type(value) is FakeTensor and value.dim() > 0
    return value.shape[0] if is_fake else builtins.len(value)


SIZE_BUILTINS: dict[str, Callable[..., object]] = {"isinstance": _isinstance, "len": _len}
vars(_isinstance)[_REPLACED] = vars(_len)[_REPLACED] = ABSENT


@contextmanager
def sizes_are_ints(namespaces: Iterable[dict[str, object]]) -> Iterator[None]:
    """In the code that has these globals, a symbolic size passes for an int, and `len(tensor)` stays symbolic."""
    with ExitStack() as stack:
        for namespace in namespaces:
            for name in SIZE_BUILTINS.keys() - namespace.keys():
                namespace[name] = SIZE_BUILTINS[name]
                stack.callback(namespace.pop, name)
        yield

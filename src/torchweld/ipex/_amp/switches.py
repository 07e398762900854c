"""The process-wide switches."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ... import _torch
from .configure import Cursor


class Mixing(NamedTuple):
    dtype: torch.dtype | None = None
    train: bool = False
    cursor: Cursor | None = None  # in int8: through the operators of a configure file


@dataclass
class Switches:
    auto_dnnl: bool = True
    jit_opt: bool = True
    mixing: Mixing = Mixing()  # noqa: RUF009  (it is immutable)


class _Thread(threading.local):
    unmixed = False


switches, _thread, _NONE = Switches(), _Thread(), Mixing()


def mixing_now() -> Mixing:
    """Backward passes stay in fp32."""
    mixing = switches.mixing
    if mixing.dtype is None or _thread.unmixed or not switches.auto_dnnl or _torch.is_in_backward():
        return _NONE
    return mixing


def is_unmixed() -> bool:
    return _thread.unmixed


@contextmanager
def unmixed() -> Iterator[None]:
    """For a compiled module, which lowers its precision by itself."""
    before, _thread.unmixed = _thread.unmixed, True
    try:
        yield
    finally:
        _thread.unmixed = before

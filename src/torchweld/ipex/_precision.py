"""Automatic bf16 and int8 on the device."""

from __future__ import annotations

import os
from contextlib import ContextDecorator
from types import EllipsisType

import torch

from ._amp.configure import Configuration, Cursor
from ._amp.switches import Mixing, switches

_MODES = ("inference", "training", "calibration")


class AmpConf:
    """The precision to mix in: `torch.bfloat16`, `torch.int8`, or None for no mixing. For int8, also the scales."""

    def __init__(
        self, mixed_dtype: torch.dtype | None = torch.bfloat16, configure_file: str | os.PathLike[str] | None = None
    ) -> None:
        if mixed_dtype not in (torch.bfloat16, torch.int8, None):
            raise ValueError(f"mixed_dtype={mixed_dtype!r} is not torch.bfloat16, torch.int8 or None")
        self.dtype, self.configure_file = mixed_dtype, configure_file
        self._configuration = Configuration(configure_file if mixed_dtype == torch.int8 else None)

    def save(self, configure_file: str | os.PathLike[str]) -> None:
        """Replaces the file with what calibration saw."""
        self._configuration.save(configure_file)


class AutoMixPrecision(ContextDecorator):
    """A context manager and a decorator. It nests, and restores the mode that it found."""

    def __init__(self, conf: AmpConf, running_mode: str = "inference") -> None:
        if not isinstance(conf, AmpConf):
            raise TypeError(f"AutoMixPrecision takes an AmpConf, not {type(conf).__name__}")
        if running_mode not in _MODES:
            raise ValueError(f"running_mode={running_mode!r} is not one of {', '.join(_MODES)}")
        if (conf.dtype, running_mode) in ((torch.int8, "training"), (torch.bfloat16, "calibration")):
            raise ValueError(f"{conf.dtype} has no {running_mode} mode")
        self._conf, self._mode = conf, running_mode
        self._outer: list[tuple[Mixing, Cursor | None]] = []

    def __enter__(self) -> AutoMixPrecision:
        is_int8 = self._conf.dtype == torch.int8
        cursor = Cursor(self._conf._configuration, self._mode == "calibration") if is_int8 else None
        self._outer.append((switches.mixing, cursor))
        switches.mixing = Mixing(self._conf.dtype, self._mode == "training", cursor)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        switches.mixing, cursor = self._outer.pop()
        if cursor and error is None:
            cursor.check_finished()


def enable_auto_mix_precision(
    mixed_dtype: AmpConf | torch.dtype | None = torch.bfloat16,
    train: bool | str = False,
    *,
    running_mode: str | None = None,
    dtype: torch.dtype | EllipsisType | None = ...,
    conf: AmpConf | None = None,
) -> AutoMixPrecision | None:
    """Sets the mode for the process. Given `(conf, running_mode)` instead, it returns the context manager."""
    mixed_dtype = conf or (mixed_dtype if isinstance(dtype, EllipsisType) else dtype)  # IPEX's releases differ
    if isinstance(mixed_dtype, AmpConf):
        return AutoMixPrecision(mixed_dtype, running_mode or (train if isinstance(train, str) else _MODES[bool(train)]))
    AutoMixPrecision(AmpConf(mixed_dtype), _MODES[bool(train)]).__enter__()
    return None


enable_auto_mixed_precision = enable_auto_mix_precision


def enable_auto_optimization(mixed_dtype: torch.dtype | None = None, train: bool = False) -> None:
    enable_auto_mix_precision(mixed_dtype, train)
    switches.auto_dnnl |= mixed_dtype is not None


def get_auto_mix_precision() -> torch.dtype | None:
    return switches.mixing.dtype

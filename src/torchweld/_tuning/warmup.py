"""Runs examples ahead of traffic, and may then close the model to captures and fallbacks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from .._frontend.forward import forwards_of
from .samples import samples_of


def _set_strict_modes(fast: nn.Module, is_strict: bool, is_warming_up: bool = False) -> None:
    for forward in forwards_of(fast).values():
        forward.strict_mode.is_strict, forward.strict_mode.is_warming_up = is_strict, is_warming_up


def warm_up(fast: nn.Module, examples: Iterable[Any], strict: bool) -> None:
    samples = list(samples_of(examples, "warmup", "Reading examples"))
    was_strict = any(forward.strict_mode.is_strict for forward in forwards_of(fast).values())
    try:
        # The second round finds the fallbacks now, and not at the first request.
        for is_strict in (False, True) if strict else (False,):
            _set_strict_modes(fast, is_strict, is_warming_up=not is_strict)
            for index, sample in enumerate(samples):
                try:
                    sample.run(fast)
                except Exception as error:
                    error.add_note(f"This was warmup batch {index}. A tuple or a list is passed as arguments.")
                    raise
    except BaseException:
        _set_strict_modes(fast, was_strict)
        raise
    _set_strict_modes(fast, strict)

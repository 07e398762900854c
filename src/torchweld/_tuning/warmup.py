"""Runs examples ahead of traffic, and may then close the model to captures and fallbacks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from .._frontend.forward import forwards_of
from .samples import Sample, samples_of

_TOKENS = 4  # one from the prompt, one that is captured, one on the first plan, and one on a template


def _set_strict_modes(fast: nn.Module, is_strict: bool, is_warming_up: bool = False) -> None:
    for forward in forwards_of(fast).values():
        forward.strict_mode.is_strict, forward.strict_mode.is_warming_up = is_strict, is_warming_up


@contextmanager
def unstrict(fast: nn.Module) -> Iterator[None]:
    was_strict = any(forward.strict_mode.is_strict for forward in forwards_of(fast).values())
    _set_strict_modes(fast, is_strict=False)
    try:
        yield
    finally:
        _set_strict_modes(fast, was_strict)


def _run(fast: nn.Module, sample: Sample) -> None:
    """An example with `max_new_tokens` is a call of `generate`."""
    if "max_new_tokens" not in sample.kwargs or not hasattr(fast, "generate"):
        sample.run(fast)
        return
    lengths = dict.fromkeys(("max_new_tokens", "min_new_tokens"), _TOKENS)
    sample._replace(kwargs=sample.kwargs | lengths).run(fast, fast.generate)  # type: ignore[arg-type]


def warm_up(fast: nn.Module, examples: Iterable[object], strict: bool) -> None:
    samples = list(samples_of(fast, examples, "warmup", "Reading examples"))
    with unstrict(fast):
        # The second round finds the fallbacks now, and not at the first request.
        for is_strict in (False, True) if strict else (False,):
            _set_strict_modes(fast, is_strict, is_warming_up=not is_strict)
            for index, sample in enumerate(samples):
                try:
                    _run(fast, sample)
                except Exception as error:
                    error.add_note(f"This was warmup batch {index}. A tuple or a list is passed as arguments.")
                    raise
    _set_strict_modes(fast, strict)

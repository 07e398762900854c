"""Finds the `Decoding` for a call, or begins one."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ..._backends.constants import RunInEager
from ..._capture.errors import NeedsPython
from ..capture_table import Capture
from ..compiled import Compiled
from ..io import caches
from ..io.arguments import Arguments
from .appender import appender_for
from .steps import NOT_RUN, Decoding, without_cache


class Decodings:
    """Of one module, for each cache that it is given by keyword."""

    def __init__(self) -> None:
        self._by_cache: weakref.WeakKeyDictionary[Any, Decoding] = weakref.WeakKeyDictionary()
        self.names: set[str] = set()  # the keywords

    def go_on(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        """The result of a call like the last on its cache, or else NOT_RUN."""
        for name in self.names & kwargs.keys():
            cache = kwargs[name]
            decoding = self._by_cache.get(cache) if caches.is_cache(type(cache)) else None  # type: ignore[arg-type]
            if decoding and decoding.name == name:
                try:
                    return decoding.step(args, kwargs)
                except (RunInEager, NeedsPython):  # the general way meets it again, and reports it
                    break
        return NOT_RUN

    def begin(self, capture: Capture, compiled: Compiled, given: Arguments) -> Any:
        """The result of a call that appends to its cache, or else NOT_RUN."""
        cache = given.containers[0]
        name = next((name for name, value in given.kwargs.items() if value is cache), None)
        if name is None or torch.is_grad_enabled() or compiled.settings.observations or not _can_be_a_key(cache):
            return NOT_RUN
        with compiled.lock:
            variant = compiled.checked_variant(given.inputs, capture.state)
            if variant and variant.appender is None:
                variant.appender = appender_for(variant, given, capture.state, compiled.settings) or False
        if not variant or not variant.appender or not _are_apart(given, name):
            return NOT_RUN
        self.names = self.names | {name}
        self._by_cache[cache] = decoding = Decoding(capture, variant, given, name)
        return decoding.step(given.args, given.kwargs)


def _can_be_a_key(cache: object) -> bool:
    return type(cache).__hash__ is object.__hash__


def _are_apart(given: Arguments, name: str) -> bool:
    """Whether the cache is given once, and none of its tensors is another argument too."""
    others = without_cache(given.args, given.kwargs, name)
    cached = caches.Contents()
    cached.describe(given.kwargs[name])
    return not others.containers and cached.positions.keys().isdisjoint(map(id, others.inputs))

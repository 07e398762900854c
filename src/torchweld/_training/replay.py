"""A call made again in eager, for the gradients that a compiled backward pass cannot give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from .._backends.generators import EagerDraws, current_generator, drawing_again
from .._capture.trace import Trace, flatten
from .versions import SavedVersions

Rerun = Callable[[Sequence[Any]], Any]  # the call in eager, on other tensors


class Replay:
    """What the call saw. The eager run is made when the first gradient is asked for, and shared with the others."""

    def __init__(self, traced: Trace, rerun: Rerun, values: Sequence[object]) -> None:
        self.saved = [
            None
            if not torch.is_tensor(value)
            else value.clone()
            if at in traced.written or value.is_inference()
            else value
            for at, value in enumerate(values)
        ]
        self._ints = [None if torch.is_tensor(value) else value for value in values]
        self._tracked = [getattr(value, "requires_grad", False) for value in self.saved]
        self._globals = SavedVersions(traced.found)
        self._rerun, self._written = rerun, traced.written
        self._random_state = current_generator().get_state() if traced.is_random else None
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        self._default_dtype = torch.get_default_dtype()
        self._done: tuple[list[Any], list[Any]] | None = None

    def values(self, saved: Sequence[Any]) -> list[Any]:
        """A weight that was frozen or thawed since the call is given as it was then."""
        self._globals.check()
        return [
            number if tensor is None else tensor if tensor.requires_grad == was else tensor.detach().requires_grad_(was)
            for tensor, number, was in zip(saved, self._ints, self._tracked)
        ]

    @contextmanager
    def as_before(self) -> Iterator[None]:
        """The call's modes and random numbers."""
        draws = nullcontext() if self._random_state is None else drawing_again(self._random_state)
        with torch.enable_grad(), draws, torch.autocast("cpu", *self._autocast), _default_dtype(self._default_dtype):
            yield

    def gradients(
        self, saved: Sequence[object], given: dict[int, torch.Tensor], parents: Sequence[int], needed: Sequence[bool]
    ) -> list[Any]:
        """Of the values and then of the `parents`, where the search stops. Results are named by their leaf's index."""
        sources, results = self._run(saved)
        stops = [results[index] for index in parents]
        wanted = [value for value, need in zip((*sources, *stops), needed) if need]
        with ExitStack() as stack:
            for stop in stops:
                stack.enter_context(_stop_at(stop))
            options: Any = {"allow_unused": True, "retain_graph": True, "create_graph": torch.is_grad_enabled()}
            found = iter(torch.autograd.grad([results[at] for at in given], wanted, list(given.values()), **options))
        return [next(found) if need else None for need in needed]

    def _run(self, saved: Sequence[object]) -> tuple[list[Any], list[Any]]:
        if self._done is None:
            with self.as_before(), nullcontext() if self._random_state is None else EagerDraws():
                # Aliases stop the search for gradients here, even if one input was computed from another.
                sources = [
                    value if type(value) is int else value.clone() if at in self._written else value.view_as(value)
                    for at, value in enumerate(self.values(saved))
                ]
                self._done = sources, flatten(self._rerun(sources))[0]
        return self._done


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    with ExitStack() as stack:
        if dtype != torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        yield


def _stop_at(tensor: torch.Tensor) -> Any:
    """The tensor's own node carries its gradient further."""
    assert tensor.grad_fn
    return tensor.grad_fn.register_prehook(
        lambda gradients: tuple(None if at == tensor.output_nr else each for at, each in enumerate(gradients))
    )

"""The eager run with which every capture begins. Its effects are the call's, and its result checks the capture."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from .._backends.generators import may_rewind_generator
from .._capture.adapters import to_host
from .._capture.errors import NeedsPython
from .._training.versions import version_of


class NeedsEagerRun(Exception):
    """No capture has been checked for this call. The message says what is new about it."""


def _form(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad and tensor.is_leaf


def _is_plain(value: Any) -> bool:
    is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested
    return is_dense and not (value.is_quantized or value.is_meta)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = to_host(tensor.detach()).resolve_conj().resolve_neg().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


class EagerCall:
    """Made just before the run, so that it can keep the values that the run may overwrite."""

    def __init__(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> None:
        self.inputs, self.state = inputs, state
        self.result: Any = None
        self.seconds = 0.0
        # Around a trace. It raises if the trace does not go as the run did.
        self.checking: Callable[[], AbstractContextManager[None]] = nullcontext
        self._values = [*inputs, *state]
        tensors = {at: value for at, value in enumerate(self._values) if _is_plain(value)}
        self._forms = {at: _form(tensor) for at, tensor in tensors.items()}
        self._versions = [(tensor, version_of(tensor)) for tensor in tensors.values()]
        # Parameters are too large to copy, and few models write to them.
        self._copies = {
            at: tensor.detach().clone()
            for at, tensor in tensors.items()
            if at < len(inputs) or not isinstance(tensor, nn.Parameter)
        }
        self._generator_before = self._generator_after = torch.get_rng_state()
        self._is_rewound = False

    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> None:
        started = time.perf_counter()
        self.result = function(*args, **kwargs)
        self.seconds = time.perf_counter() - started
        self._generator_after = torch.get_rng_state()

    def check_forms(self) -> None:
        """A trace is made after the run, and must find the tensors as the run did."""
        if any(_form(self._values[at]) != form for at, form in self._forms.items()):
            raise NeedsPython("forward changes the shape, dtype or requires_grad of an argument or a weight")

    def values_before(self, written: Iterable[int]) -> list[Any] | None:
        """The inputs and the state, with copies of their old values at these positions. None if one was not kept."""
        if not self._copies.keys() >= set(written):
            return None
        return [self._copies[at] if at in written else value for at, value in enumerate(self._values)]

    def rewind_generator(self) -> bool:
        """Puts back the random numbers that the run drew, unless another thread could notice."""
        if torch.equal(self._generator_before, self._generator_after):
            return True
        self._is_rewound = may_rewind_generator()
        if self._is_rewound:
            torch.set_rng_state(self._generator_before)
        return self._is_rewound

    def restore_generator(self) -> None:
        """After a rewind, leaves the generator where the run left it."""
        if self._is_rewound:
            torch.set_rng_state(self._generator_after)

    def wrote_nothing(self, others: Iterable[tuple[torch.Tensor, int | None]] = ()) -> bool:
        """`others` are the further tensors that the run could reach, each with its version beforehand."""
        copied = {id(self._values[at]) for at in self._copies}
        for tensor, version in (*self._versions, *others):
            if version_of(tensor) != version or (version is None and id(tensor) not in copied):
                return False
        return all(torch.equal(_bytes_of(self._values[at]), _bytes_of(copy)) for at, copy in self._copies.items())

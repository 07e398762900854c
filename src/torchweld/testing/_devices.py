"""The same function on the CPU, on the device and on each engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._places import CPU, ENGINES, ON_DEVICE, Place, as_arguments, worst_element


def _outcome(place: Place, function: Callable[..., Any], inputs: tuple[Any, ...]) -> dict[str, Tensor]:
    with torch.enable_grad():
        outputs = place.bind(function)(*inputs)
    outcome = {f"output {position}": output for position, output in enumerate(outputs)}
    sources = {at: x for at, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    ends = [output for output in outputs if output.requires_grad]
    if sources and ends:
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(end.shape, generator=generator, dtype=end.dtype) for end in ends]
        gradients = torch.autograd.grad(ends, list(sources.values()), weights, materialize_grads=True)
        outcome |= {f"the gradient of input {at}": gradient for at, gradient in zip(sources, gradients)}
    return outcome


def check_devices(
    function: Callable[..., Any], inputs: Tensor | Sequence[Any], *, rtol: float = 1e-4, atol: float = 1e-5
) -> None:
    """Raises AssertionError, naming the worst element, unless the device and every engine agree with the CPU.

    It compares the outputs, and the gradients of those inputs that require one. `function` may be a module.
    """
    arguments = as_arguments(inputs)
    expected = _outcome(CPU, function, arguments)
    if not expected:
        raise ValueError("the function returns no tensor, so there is nothing to compare")
    for place in (ON_DEVICE, *ENGINES):
        actual = _outcome(place, function, arguments)
        if list(actual) != list(expected):
            raise AssertionError(f"{place.name} gives {list(actual)}, and {CPU.name} gives {list(expected)}")
        for name, want in expected.items():
            got = actual[name]
            if (got.shape, got.dtype) != (want.shape, want.dtype):
                raise AssertionError(
                    f"{name} is {got.dtype} {tuple(got.shape)} on {place.name}, "
                    f"and {want.dtype} {tuple(want.shape)} on {CPU.name}"
                )
            if (index := worst_element(got, want, rtol, atol)) is not None:
                raise AssertionError(
                    f"{name} differs most at {index}: "
                    f"{got[index].item():.7g} on {place.name}, and {want[index].item():.7g} on {CPU.name}"
                )

"""A function's gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from ._places import CPU, ON_DEVICE, as_arguments, worst_element


def _disagreements(
    run: Callable[..., Sequence[Tensor]], inputs: list[Any], eps: float, rtol: float, atol: float
) -> Iterator[tuple[float, str]]:
    """`gradcheck` prints whole Jacobians. This finds the one element that is worst for each input and output."""
    for at, x in enumerate(inputs):
        if not (isinstance(x, Tensor) and x.requires_grad and x.numel()):
            continue

        def of_this(value: Tensor, at: int = at) -> tuple[Tensor, ...]:
            return tuple(run(*inputs[:at], value, *inputs[at + 1 :]))

        steps = (torch.zeros(x.numel(), dtype=x.dtype).index_fill_(0, torch.tensor(i), eps) for i in range(x.numel()))
        with torch.no_grad():
            pairs = [(of_this(x + step.view(x.shape)), of_this(x - step.view(x.shape))) for step in steps]
        for position, claimed in enumerate(torch.autograd.functional.jacobian(of_this, x)):
            slopes = [(above[position] - below[position]) / (2 * eps) for above, below in pairs]
            measured = torch.stack(slopes, -1).view(claimed.shape)
            if (index := worst_element(claimed, measured, rtol, atol)) is not None:
                split, got, want = len(index) - x.dim(), claimed[index].item(), measured[index].item()
                yield (
                    abs(got - want),
                    (
                        f"the derivative of output {position} at {index[:split]} by input {at} at {index[split:]} "
                        f"is {got:.7g}, and finite differences give {want:.7g}"
                    ),
                )


def check_gradients(
    function: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    rtol: float = 1e-3,
    atol: float = 1e-5,
) -> None:
    """Raises AssertionError, naming the worst element, unless autograd agrees with finite differences.

    It runs in float64, on the CPU and on the device. The inputs that require a gradient are checked, or if none
    does, all the floating-point ones. Outputs are counted among the floating-point ones. `function` may be a module.
    """
    arguments = list(as_arguments(inputs))
    floats = {at: x for at, x in enumerate(arguments) if isinstance(x, Tensor) and x.is_floating_point()}
    if not floats:
        raise ValueError("no input is a floating-point tensor, so there is no gradient to check")
    checks_all = not any(x.requires_grad for x in floats.values())
    for at, x in floats.items():
        arguments[at] = x.detach().double().requires_grad_(checks_all or x.requires_grad)
    for place in (CPU, ON_DEVICE):
        bound = place.bind(function, torch.float64)

        def run(*values: Any, bound: Callable[..., list[Tensor]] = bound) -> tuple[Tensor, ...]:
            return tuple(output for output in bound(*values) if output.is_floating_point())

        with torch.enable_grad():
            try:
                torch.autograd.gradcheck(run, arguments, eps=eps, rtol=rtol, atol=atol)
            except GradcheckError as error:
                _, worst = max(_disagreements(run, arguments, eps, rtol, atol), default=(0.0, str(error)))
                raise AssertionError(f"on {place.name}, {worst}") from None

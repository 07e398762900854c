"""Running a plan for a caller: outside the caller's modes, and from results to what the function returns and writes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .._backends.constants import RunInEager
from .._backends.generators import with_repeatable_draws
from .._capture.adapters import from_host
from .._capture.trace import Output, Shape, Trace
from .._ir.sizes import SizeValues
from .._runtime.memory import address_of_storage
from .._runtime.undo import UndoLog
from .._torch import count_function_modes
from .plan import Plan


def plain_torch() -> AbstractContextManager[None]:
    """Constants outlive the call that computes them, so they take on none of its modes."""
    has_modes = torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
    return _without_modes() if has_modes or count_function_modes() else nullcontext()


@contextmanager
def _without_modes() -> Iterator[None]:
    # A device's context slows every tensor method, so it is entered only to override another.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    uncast = torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), uncast, on_cpu:
        yield


def run_plan(traced: Trace, plan: Plan, values: Sequence[object]) -> list[Any]:
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):  # the graph has its casts already
            return run_plan(traced, plan, values)
    if torch.is_grad_enabled():
        with torch.no_grad():
            return run_plan(traced, plan, values)
    if traced.written:
        results = _run_writing(traced, plan, values)
    else:
        results = with_repeatable_draws(lambda: plan.run(values)) if traced.is_random else plan.run(values)
    return leaves_of(traced, plan.sizes, results, values)


def _run_writing(traced: Trace, plan: Plan, values: Sequence[Any]) -> list[torch.Tensor]:
    """Lets the plan write straight into the call's tensors. Such a tensor is then its own result."""
    log = UndoLog(values[position] for position in traced.written)

    def attempt() -> list[torch.Tensor]:
        log.undo()
        return plan.run(values)

    with log:
        results = with_repeatable_draws(attempt) if traced.is_random else attempt()
    for index, position in enumerate(traced.written):
        if results[index].untyped_storage() is values[position].untyped_storage():
            results[index] = values[position]
    return results


def leaves_of(traced: Trace, sizes: SizeValues, results: list[torch.Tensor], values: Sequence[Any]) -> list[Any]:
    for position, device in traced.devices.items():
        results[position] = from_host(results[position], device)
    for position, result in zip(traced.written, results):
        values[position].copy_(result)  # from itself, this only advances its version
    leaves: list[Any] = []
    for leaf in traced.outputs:
        if leaf is None:  # as for each tensor that was appended to a cache
            leaves.append(None)
            continue
        if not isinstance(leaf, Output):
            leaves.append(torch.Size(sizes.shape(leaf.sizes)) if type(leaf) is Shape else sizes(leaf))
            continue
        tensor = (results if leaf.is_result else values)[leaf.position]
        if leaf.view:
            shape, strides, offset = sizes.within(leaf.view)
            tensor = tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)
        leaves.append(tensor)
    return leaves


def check_writes(written: Sequence[int], values: Sequence[Any]) -> None:
    if not torch.is_inference_mode_enabled() and any(values[at].is_inference() for at in written):
        raise RunInEager("an inference tensor is changed in place")
    if _are_surely_alone(written, values):
        return
    changed = set(written)
    spans = [
        (*_span(value), at in changed) for at, value in enumerate(values) if torch.is_tensor(value) and value.numel()
    ]
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            raise RunInEager("a tensor that is changed in place shares its memory with another")
        end_of_any = max(end_of_any, end)
        if is_written:
            end_of_written = max(end_of_written, end)


def _are_surely_alone(written: Sequence[int], values: Sequence[Any]) -> bool:
    """A quick test for a model with many weights. Any tensor that shares memory which torch allocated starts in it."""
    starts = sorted([value.const_data_ptr() for value in values if value is not None and type(value) is not int])
    for tensor in map(values.__getitem__, written):
        start, end = _span(tensor)
        if not tensor.untyped_storage().resizable() or bisect_left(starts, end) - bisect_left(starts, start) > 1:
            return False
    return True


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of its storage. Storages can overlap, if they came from NumPy or from a buffer."""
    start = address_of_storage(tensor)
    return start, start + tensor.untyped_storage().nbytes()

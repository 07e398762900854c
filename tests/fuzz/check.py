"""Runs a case in eager and compiled, and compares all that a caller could see."""

import contextlib
import warnings
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchweld

_TOLERANCE = 1e-4  # of a tensor's largest value
_ROUNDING = 1e-6
_NOISY_RUNS = 6
_MISMATCH_WARNING = "differs from eager"


class Failure(NamedTuple):
    kind: str  # shrinking keeps it
    detail: str


class Verdict(NamedTuple):
    failure: Failure | None
    kernels_ran: bool
    excuse: str = ""  # why a difference is not torchweld's fault


class _Rounding(TorchDispatchMode):
    """Moves each computed value by about a rounding error, to show what in a case such errors decide."""

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        inputs = [each for each in tree_leaves(args) if _is_float(each)]
        if inputs and not func.is_view and not func._schema.is_mutable:
            for value in filter(_is_float, tree_leaves(result)):
                # A sum's error goes with its terms, which may be far larger than it is.
                size = value.abs() if torch.Tag.pointwise in func.tags else max(map(_largest, (value, inputs[0])))
                noise = torch.randn(value.shape, generator=self._generator) * size * _ROUNDING
                value.add_(noise.nan_to_num(0, 0, 0))
        return result


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 0


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def _sharing(tensors):
    """For each tensor, the first one that has the same storage."""
    storages = [tensor.untyped_storage()._cdata if tensor.numel() else None for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def _observe(model, inputs, gradients):
    """One call, with its backward pass, as pairs of a label and a value."""
    for value in inputs:
        value.requires_grad_(gradients == "all")
    try:
        with torch.set_grad_enabled(gradients != "none"):
            results = model(*inputs)
            yield "error", None
            for result in results:
                yield "result", result.detach().clone()
                yield (
                    "strides",
                    [stride for size, stride in zip(result.shape, result.stride()) if size > 1 and result.numel()],
                )
                yield "requires_grad", result.requires_grad
            yield "shared memory", _sharing([*inputs, *model.buffers(), *results])
            yield "next draw", torch.rand(()).item()
            if tracked := [result for result in results if result.requires_grad]:
                torch.autograd.backward(tracked, [torch.randn(result.shape) for result in tracked])
            yield "error", None
    except Exception as error:
        yield "error", _Raised(error)
    for value in inputs:
        yield "input", value.detach().clone()
    for value in model.buffers():
        yield "buffer", value.detach().clone()
    for value in (*inputs, *model.parameters()):
        yield "gradient", value.grad.clone() if value.is_leaf and value.grad is not None else None


class _Raised:
    def __init__(self, error):
        self.kind, self.text = type(error), str(error).partition("\n")[0][:200]

    def __eq__(self, other):
        return isinstance(other, _Raised) and self.kind is other.kind

    def __repr__(self):
        return f"{self.kind.__name__}({self.text!r})"


def _tell(case, prepare=lambda model: model, mode=None):
    """Gives the model, what each call showed, and the warnings."""
    build, story = case.load()
    calls = []

    def call(*inputs):
        with mode or contextlib.nullcontext():
            calls.append(list(_observe(model, inputs, case.gradients)))

    with torch.random.fork_rng([]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        model = prepare(build())
        story(model, call)
    return model, calls, [str(warning.message) for warning in caught]


def _distance(expected, actual):
    """The largest difference. NaN equals NaN, and is infinitely far from any number."""
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    gaps = (expected.double() - actual.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    return gaps.max().item() if gaps.numel() else 0.0


def _are_alike(expected, actual):
    tensors = isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)
    return tensors and (expected.shape, expected.dtype) == (actual.shape, actual.dtype)


def _first_difference(expected_calls, actual_calls, noisy_runs=()):
    for number, (expected_call, actual_call) in enumerate(zip(expected_calls, actual_calls, strict=True)):
        for at, ((label, expected), (_, actual)) in enumerate(zip(expected_call, actual_call)):
            if _are_alike(expected, actual):
                noisy = [run[number][at][1] for run in noisy_runs if len(run[number]) == len(expected_call)]
                noise = max((_distance(expected, each) for each in noisy if _are_alike(expected, each)), default=0)
                distance = _distance(expected, actual)
                if distance > _TOLERANCE * max(_largest(expected), 0.01) + 4 * noise:
                    return Failure(label, f"call {number}: off by {distance:.3g}, of up to {_largest(expected):.3g}")
            elif isinstance(expected, torch.Tensor) or isinstance(actual, torch.Tensor) or expected != actual:
                return Failure(label, f"call {number}: eager has {_brief(expected)}, torchweld {_brief(actual)}")
    return None


def _brief(value):
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def _compiler(backend):
    torch._dynamo.reset()
    return lambda model: torch.compile(model, backend=backend)


def check(case):
    try:
        return _compare(case)
    except Exception as error:  # outside a call, as in `optimize` or `explain`
        return Verdict(Failure("crash", repr(_Raised(error))), False)


def _compare(case):
    _, expected, _ = _tell(case)
    fast, actual, warned = _tell(case, torchweld.optimize if case.entry == "optimize" else _compiler("torchweld"))
    kernels_ran = any(step.engine == "native" for step in torchweld.explain(fast).steps)
    # After this warning the answer is eager's, so only the warning shows the fault.
    mismatch = next((Failure("warning", text) for text in warned if _MISMATCH_WARNING in text), None)
    if not mismatch and not _first_difference(expected, actual):
        return Verdict(None, kernels_ran)

    if case.entry == "compile" and not mismatch:
        _, under_dynamo, _ = _tell(case, _compiler("eager"))
        expected = under_dynamo
        if not _first_difference(expected, actual):
            return Verdict(None, kernels_ran, "Dynamo")
    noisy_runs = [_tell(case, mode=_Rounding(seed))[1] for seed in range(_NOISY_RUNS)]
    failure = _first_difference(expected, actual, noisy_runs) or mismatch
    return Verdict(failure, kernels_ran, "" if failure else "rounding")

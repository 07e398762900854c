"""What a report's forms share: steps in groups, and what to do about a fallback."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from .step import Step

# By words of the reason. The first that fits counts.
_ADVICE = {
    "hooks": "Remove the hooks, or put them on the outermost module.",
    "no instruction set": "Run it on Linux or Windows, on a CPU with AVX2.",
    "transform or a tracer": "Call the model outside the transform or the tracer.",
    "float64|only in float32": "Use float32 there.",
    "complex": "Keep the real and imaginary parts in tensors of their own.",
    "nests? its input": "Build the encoder with enable_nested_tensor=False.",
    "an argument is an object": "Pass tensors, or a plain dict of them.",
    "no kernel|have a kernel|only bilinear": "Write it with other operators, or move it out of forward.",
    "keeps? changing|keep being replaced|would not pay": "Pass what changes as a tensor, or update weights in place.",
    "depend on its tensors' values|returns a Python value": "Use torch.where, not .item() or a branch.",
    "changes Python state|sets an attribute|changes a list": "Keep the state in a buffer, or set it outside forward.",
    "no guard can follow|forward calls|forward uses": "Move that line out of forward.",
    "gaps in": "Pass the tensor with .contiguous().",
    "leave no sign": "Use weights that torch allocated, as in copy.deepcopy(model).",
    "NaN or infinity|huge values": "Look for NaN, huge values or a bad index in the inputs.",
    "is empty": "Skip the call when a batch is empty.",
    "differs from eager's": "Report it, with the model and its inputs.",
    'engine="aten"': 'Leave out engine="aten".',
    "calibration": "Nothing: it ends with the calibration.",
    "random numbers": "Draw them outside forward, or call .eval() if this is inference.",
    "train mode|in train": "Call .eval() if this is inference.",
}
_GENERAL_ADVICE = "If it matters, move that part out of forward, or optimize the modules inside it."


class Group(NamedTuple):
    """Steps of one kind."""

    steps: list[Step]
    share: float

    @property
    def first(self) -> Step:
        return self.steps[0]

    @property
    def modules(self) -> str:
        """With * for each number in which they differ."""
        paths = [re.split(r"(\d+)", step.module or "(model)") for step in self.steps]
        if len({tuple(path[::2]) for path in paths}) > 1:
            return f"{self.first.module or '(model)'} and others"
        return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*paths))

    @property
    def operators(self) -> str:
        return " + ".join(self.first.operators).replace("native_", "").replace("_legit_no_training", "")

    @property
    def of_peak(self) -> float | None:
        rated = [step for step in self.steps if step.rate is not None and step.peak]
        seconds = sum(step.seconds for step in rated)
        reached = sum(step.seconds * (step.rate or 0) / (step.peak or 1) for step in rated)
        return reached / seconds if seconds else None

    @property
    def advice(self) -> str:
        return next((text for words, text in _ADVICE.items() if re.search(words, self.first.reason)), _GENERAL_ADVICE)


def _grouped(steps: Iterable[Step], key: Callable[[Step], Hashable]) -> list[Group]:
    found: dict[Hashable, list[Step]] = defaultdict(list)
    for step in steps:
        found[key(step)].append(step)
    return [Group(each, sum(step.share for step in each)) for each in found.values()]


def _dearest_first(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -group.share)


def by_kind(steps: Iterable[Step]) -> list[Group]:
    """A model's repeated layers differ only in their numbers."""
    return _dearest_first(
        _grouped(steps, lambda step: (re.sub(r"\d+", "0", step.module), step.operators, step.engine, step.precision))
    )


def by_reason(steps: Iterable[Step]) -> list[Group]:
    """The steps that kernels could take, if the program were changed."""
    avoidable = (step for step in steps if step.engine == "aten" or step.operators == ("checksum",))
    return _dearest_first(_grouped(avoidable, lambda step: (step.operators, step.reason)))


def by_module(steps: Iterable[Step]) -> list[Group]:
    """In the order in which they first ran."""
    return _grouped(steps, lambda step: step.module)

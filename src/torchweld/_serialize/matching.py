"""Chooses the saved trace that holds for a call, or says what the file does take."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._frontend.io.arguments import Slot
from .._ir.sizes import SizeValues
from .._runtime.views import View
from .format.calls import Signature, describe, pattern_of, tensor_text
from .format.decoding import SavedTrace
from .format.errors import require
from .runner import Runner

_REMEDY = "A loaded model cannot trace again: call the optimized model this way, and then save it"


class Match(NamedTuple):
    runner: Runner
    places: list[int]  # where each of the trace's inputs is among the call's tensors
    sizes: SizeValues


def current_modes() -> tuple[torch.dtype | None, torch.dtype]:
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return autocast, torch.get_default_dtype()


class Matcher:
    def __init__(self, signature: Signature, runners: Sequence[Runner]) -> None:
        self._signature, self._runners = signature, runners
        self._by_pattern: dict[Hashable, list[tuple[Runner, list[int]]]] = defaultdict(list)
        for runner in runners:
            slots: list[Slot] = []
            pattern = pattern_of(signature.bind(runner.saved.args, runner.saved.kwargs), slots)
            positions = [slot.position for slot in slots]
            require(len(set(positions)) == len(runner.saved.inputs), "an input is not among the arguments")
            self._by_pattern[pattern].append((runner, positions))

    def match(self, bound: Mapping[str | int, Any], pattern: Hashable, tensors: Sequence[torch.Tensor]) -> Match:
        """A trace for the tensors' own layout comes first. Any other gives the same values, with other strides."""
        found = []
        for runner, positions in self._by_pattern.get(pattern, ()):
            saved = runner.saved
            places = [positions.index(position) for position in range(len(saved.inputs))]
            inputs = [tensors[place] for place in places]
            if (
                (saved.autocast, saved.default_dtype) == current_modes()
                and all(tensor is inputs[position] for tensor, position in zip(tensors, positions))
                and [tensor.dtype for tensor in inputs] == [spec.dtype for spec in saved.inputs]
                and (sizes := saved.sizes_for([tensor.shape for tensor in inputs]))
            ):
                relaid = {
                    at
                    for at, (tensor, spec) in enumerate(zip(inputs, saved.inputs))
                    if not View.of_constant(tensor).has_strides(sizes.shape(spec.strides or ()))
                }
                if not relaid:
                    return Match(runner, places, sizes)
                if not relaid & runner.shared_inputs:
                    found.append(Match(runner, places, sizes))
        if not found:
            raise ValueError(self._refusal(bound, pattern))
        return found[0]

    def _refusal(self, bound: Mapping[str | int, Any], pattern: Hashable) -> str:
        similar = [runner for runner, _ in self._by_pattern.get(pattern, ())] or self._runners
        call = describe(bound, lambda tensor: tensor_text(tensor.dtype, tensor.shape)) + _modes_text(*current_modes())
        if not similar:
            return f"the saved model takes only generate, and not the call {call}.\n{_REMEDY}"
        offered = dict.fromkeys(f"\n  {self.describe(runner)}" for runner in similar)
        return f"the saved model has no graph for the call {call}. It takes:{''.join(offered)}\n{_REMEDY}"

    def describe(self, runner: Runner) -> str:
        saved, slots = runner.saved, list[Slot]()
        bound = self._signature.bind(saved.args, saved.kwargs)
        pattern_of(bound, slots)
        text = describe(bound, lambda slot: tensor_text(*saved.inputs[slot.position][1::-1]))
        conditions = _conditions(saved)
        conditions += ["one tensor is passed twice"] * (len(slots) > len(saved.inputs))
        changed = runner.shared_inputs & set(range(len(saved.inputs)))
        conditions += [f"tensor {at} has the strides {saved.inputs[at].strides}" for at in sorted(changed)]
        text += _modes_text(saved.autocast, saved.default_dtype) + " where " * bool(conditions) + ", ".join(conditions)
        return _short_symbols(text)


def _conditions(saved: SavedTrace) -> list[str]:
    """Without those that say nothing, or that the shapes and each symbol's range show already."""
    shown = {symbol for spec in saved.inputs for size in spec.shape for symbol in getattr(size, "free_symbols", ())}
    conditions = [each for each in saved.trace.guard.conditions if getattr(each, "free_symbols", {None}) <= shown]
    texts = dict.fromkeys(map(str, conditions))
    return [text for text in texts if not re.fullmatch(r"s\d+ (>= 1|<= \d{19}|[<>] \d+)|True", text)]


def _short_symbols(text: str) -> str:
    return re.sub(r"\bs0{1,3}(?=\d)", "s", text)


def _modes_text(autocast: torch.dtype | None, default_dtype: torch.dtype) -> str:
    text = f" under autocast to {autocast}" if autocast else ""
    return text + f" with the default dtype {default_dtype}" * (default_dtype != torch.float32)

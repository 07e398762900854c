"""The small steps that send each token of a mixture to its experts: choosing them, and sorting the tokens by expert."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._codegen.control import fault_if, loop
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Value, constant, where
from .._runtime.launch import Int, Launch, Memory
from .._runtime.symbolic import sym_min
from .._runtime.views import View
from .access import share
from .machine import Machine

_F32 = torch.float32


class _TopArgs(NamedTuple):
    scores: Memory
    places: Memory
    among_equals: Memory
    rows: Int
    width: Int
    count: Int
    tasks: Int


@dataclass(frozen=True)
class TopPlaces:
    faults_on_ties: bool  # or else the first of equal scores wins

    def emit(self, args: _TopArgs, task: Value, scratch: Pointer) -> None:
        left = scratch.view(_F32)
        with loop(*share(args.rows, args.tasks, task)) as row:
            scores, places = args.scores + row * args.width, args.places + row * args.count
            are_equal = Variable(constant(True, torch.bool))
            with loop(0, args.width) as at:
                left[at] = score = scores[at].to(_F32)
                fault_if(score.ne(score), None)
                are_equal.value &= score.eq(scores[0].to(_F32))
            with loop(0, args.count) as rank:
                place, is_tied = self._best(left, args.width)
                left[place] = math.nan
                places[rank] = where(are_equal.value, args.among_equals[rank], place)
                if self.faults_on_ties:
                    fault_if(is_tied & ~are_equal.value, None)

    @staticmethod
    def _best(left: Pointer, width: Value) -> tuple[Value, Value]:
        """NaN marks those that are taken."""
        best, place = Variable(constant(math.nan, _F32)), Variable(0)
        is_tied = Variable(constant(False, torch.bool))
        with loop(0, width) as at:
            score = left[at]
            is_better = (best.value < score) | best.value.ne(best.value)
            is_tied.value = (is_tied.value | score.eq(best.value)) & ~is_better
            best.value, place.value = where(is_better, score, best.value), where(is_better, at, place.value)
        return place.value, is_tied.value


def launch_top_places(machine: Machine, scores: View, places: View, among_equals: View, faults_on_ties: bool) -> Launch:
    """Both are dense. `among_equals` are the places that a row of equal scores gets, as a row of padding does."""
    rows, width, count = math.prod(scores.shape[:-1]), scores.shape[-1], places.shape[-1]
    tasks = sym_min(machine.task_count(2 * rows * width * count), rows)
    return Launch(
        TopPlaces(faults_on_ties), _TopArgs(scores, places, among_equals, rows, width, count, tasks), tasks, 4 * width
    )


class _SortArgs(NamedTuple):
    keys: Memory
    result: Memory
    length: Int
    bins: Int


@dataclass(frozen=True)
class CountingSort:
    def emit(self, args: _SortArgs, task: Value, scratch: Pointer) -> None:
        counts, ends, ordered = args.result, args.result + args.bins, args.result + 2 * args.bins
        order, ranks = ordered + args.length, ordered + 2 * args.length

        def key_at(at: Value) -> Value:
            is_outside = ((key := args.keys[at]) < 0) | (key >= args.bins)
            fault_if(is_outside, None)
            return where(is_outside, 0, key)

        with loop(0, args.bins) as key:
            counts[key] = 0
        with loop(0, args.length) as at:
            counts[key_at(at)] += 1
        total = Variable(0)
        with loop(0, args.bins) as key:
            ends[key] = total.value  # where its run starts, until the run is filled
            total.value += counts[key]
        with loop(0, args.length) as at:
            rank = ends[key := key_at(at)]
            ends[key], ordered[rank], order[rank], ranks[at] = rank + 1, key, at, rank


def launch_counting_sort(keys: View, result: View, bins: int) -> Launch:
    return Launch(CountingSort(), _SortArgs(keys, result, keys.shape[0], bins), 1)

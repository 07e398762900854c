"""Scales packed weights for Winograd's inner product, and tells whether they suit it.

Its error follows the norms of a row of inputs and of an output's weights. So does the plain sum's, if each output gives
a fair weight to nearly all inputs. Only such weights suit.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from .._codegen.control import fault_if, loop
from .._codegen.dots import WINOGRAD
from .._codegen.isa import Isa
from .._codegen.jit import free_threads
from .._codegen.memory import Pointer, Span, Variable
from .._codegen.values import Value, constant, fma, fold_lanes, intrinsic, where
from .._codegen.vector_math import two_to
from .._runtime.launch import Float, Int, Kernel, Launch, Memory
from .._runtime.program import IndexFault, Program
from .._runtime.views import View
from .inner_product import most_slight, power_of_root

_F32, _I32 = torch.float32, torch.int32
_NEIGHBOURS = 16  # outputs, which a task takes
_SLIGHT = 2.0**-14  # a squared weight, beside its output's mean
_MOST_CROSSED = 16  # the sum of squares of w1 w2, beside that of a plain sum's products
SHORT_DENOMINATOR = 256  # plain sums of such fractions can be exact
_MOST_POWER = 56  # of a scale, so that its square and its inverse's are numbers


class Balance(NamedTuple):
    """The weights are `panels * outputs * inputs`. The scales are powers of two, or zero where all weights are."""

    panels: Memory  # (panel, input, column)
    starts: Memory  # less each column's sum of w1 w2
    outputs: Memory
    inputs: Memory


class _Args(NamedTuple):
    balance: Balance
    shares: Memory  # (task, input)
    inverses: Memory  # of the inputs' scales
    depth: Int
    width: Int
    inputs_read: Float


class _Neighbours:
    """The columns that a task takes."""

    def __init__(self, args: _Args, task: Value) -> None:
        left, self._args = task * _NEIGHBOURS, args
        self._first = left // args.width * args.width * args.depth + left % args.width
        self.span = Span(left, _NEIGHBOURS)

    def at(self, k: Value) -> Span:
        return Span(self._first + k * self._args.width, _NEIGHBOURS)

    def sum_of_squares(self) -> Value:
        total = Variable(constant(0, _F32, _NEIGHBOURS))
        with loop(0, self._args.depth) as k:
            weights = self._args.balance.panels[self.at(k)] * self._args.inverses[k]
            total.value = fma(weights, weights, total.value)
        return total.value


@dataclass(frozen=True)
class _FindShares:
    """Of each input in the columns' sums of squares."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        columns = _Neighbours(args, task)
        total = columns.sum_of_squares()
        inverse = where(total > 0.0, 1.0 / total, 0.0)
        with loop(0, args.depth) as k:
            weights = args.balance.panels[columns.at(k)]
            args.shares[task * args.depth + k] = fold_lanes(operator.add, weights * weights * inverse)


@dataclass(frozen=True)
class _ScaleColumns:
    """To a norm near one. It raises the fault flag for weights that do not suit."""

    def emit(self, args: _Args, task: Value, scratch: Pointer) -> None:
        columns, panels = _Neighbours(args, task), args.balance.panels
        total = columns.sum_of_squares()
        power, is_used = power_of_root(total), total.ne(0.0)
        fault_if(is_used & (abs(power) > _MOST_POWER), None)
        inverse = where(is_used, two_to(-power), 0.0)
        least = total * inverse * inverse * _SLIGHT / args.inputs_read
        starts, crossed = (Variable(constant(0, _F32, _NEIGHBOURS)) for _ in range(2))
        slight, is_short = Variable(constant(0, _I32, _NEIGHBOURS)), Variable(is_used)
        with loop(0, args.depth, WINOGRAD.chain) as first:
            chain = []
            for k in (first + step for step in range(WINOGRAD.chain)):
                weights = panels[columns.at(k)]
                panels[columns.at(k)] = scaled = weights * args.inverses[k] * inverse
                counts, whole = is_used & args.inverses[k].ne(0.0), weights * SHORT_DENOMINATOR
                fault_if(~counts & weights.ne(0.0), None)  # their squares underflow
                slight.value += (counts & (scaled * scaled < least)).to(_I32)
                is_short.value &= intrinsic("floor", whole).eq(whole)
                chain.append(scaled)
            product = chain[0] * chain[1]
            starts.value -= product
            crossed.value = fma(product, product, crossed.value)
        is_uneven = (slight.value > most_slight(args.depth).to(_I32)) | (
            crossed.value * args.inputs_read > _MOST_CROSSED
        )
        fault_if(is_short.value | is_uneven, None)
        args.balance.starts[columns.span] = starts.value
        args.balance.outputs[columns.span] = where(is_used, two_to(power), 0.0)


def balance_in_place(isa: Isa, balance: Balance) -> bool:
    """`balance` has tensors, of which the panels are filled in. False if they do not suit, which spoils them."""
    count, depth, width = balance.panels.shape
    tasks = count * width // _NEIGHBOURS
    shares, inverses = np.empty((tasks, depth), np.float32), np.ones(depth, np.float32)

    def run(kernel: Kernel) -> None:
        found, divisors = (View.of_constant(torch.from_numpy(each)) for each in (shares, inverses))
        views = Balance(*map(View.of_constant, balance))
        args = _Args(views, found, divisors, depth, width, float(np.count_nonzero(inverses)))
        Program([Launch(kernel, args, tasks)], [], [], [], isa, free_threads()).run([])

    run(_FindShares())
    totals = shares.sum(0)
    is_read = totals != 0
    powers = np.frexp(totals[is_read])[1] // 2
    if not np.isfinite(totals).all() or not is_read.any() or np.ptp(powers) > _MOST_POWER:
        return False
    # With random signs, x1 x2 cannot pile up in the sums where all inputs are positive.
    scales = np.ldexp(np.random.default_rng(0).choice([-1.0, 1.0], len(powers)), powers - powers.max())
    inverses[:] = 0
    balance.inputs.numpy()[:depth][is_read], inverses[is_read] = scales, 1 / scales
    try:
        run(_ScaleColumns())
    except IndexFault:
        return False
    return True

"""The reasons for which a position is needed. Each can add the nodes that say which positions those are."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import sympy
import torch
from torch.fx import Node

from ..._codegen.formula import REDUCTIONS, Formula, apply, operand, select
from ..._ir import movement, padding
from ..._ir.arguments import AttentionArgs, MapReduceArgs, ViewArgs
from ..._ir.graph import Level, Size, Sizes, arguments, dtype_of, level_of, shape_of
from ..lowering.builder import Builder, broadcast_shape
from .finite import stays_finite

_BOOL = torch.bool
_FAR_BELOW = 1e30  # its row's best, a mask leaves a key a weight of exactly zero


def same_size(one: Sizes, other: Sizes) -> bool:
    return bool(sympy.expand(math.prod(one) - math.prod(other)) == 0)


@dataclass(frozen=True)
class Visible:
    """The keys that an attention mask shows to some query."""

    mask: Node
    leaks_nan: ClassVar = True  # in eager, through a weight of zero

    @staticmethod
    def of(args: AttentionArgs) -> Visible | None:
        if args.mask is None or level_of(args.mask) is not Level.RUNTIME or len(shape_of(args.mask)) != 4:
            return None
        return Visible(args.mask) if shape_of(args.mask)[3] == shape_of(args.key)[2] != 1 else None

    def positions(self, b: Builder, length: Size) -> Node:
        def shown(mask: Formula) -> Formula:
            return ~(mask.eq(-math.inf) | (mask - apply("amax", mask) < -_FAR_BELOW))

        seen = b.map(shown, _unexpanded(self.mask, keeping=3), dtype=_BOOL, working=torch.float32, axes=(3,))
        by_any = b.map(lambda each: apply("amax", each), seen, dtype=_BOOL, axes=(1, 2), collapse=True)
        return b.reshape(by_any, (shape_of(by_any)[0], length))


@dataclass(frozen=True)
class Sliced:
    """The same positions of every sequence, such as a classifier's first."""

    start: Size
    stop: Size
    leaks_nan: ClassVar = False

    @staticmethod
    def of(view: Node) -> Sliced | None:
        x, axis, *bounds = arguments(view)
        if axis != 1 or len(shape_of(x)) != 3 or shape_of(x)[1] == 1:
            return None
        if view.target is movement.narrow:
            return Sliced(*bounds[:2])
        return Sliced(bounds[0], bounds[0] + 1 or None) if type(bounds[0]) is int else None

    def positions(self, b: Builder, length: Size) -> Node:
        return b.add(padding.sliced_positions, length, self.start, self.stop, shape=(1, length), dtype=_BOOL)


@dataclass(frozen=True)
class _Term:
    """A formula over sources that have one value for each position or for each sequence."""

    formula: Formula
    sources: tuple[Node, ...]

    @staticmethod
    def of(term: Formula, operands: Sequence[Node], early: Collection[Node]) -> _Term | None:
        used = sorted({each.detail for each in term.terms if each.op == "operand"})
        if not used or term.uses("take", *REDUCTIONS) or any(operands[at] not in early for at in used):
            return None
        renumbered = term.substitute({old: operand(new, dtype_of(operands[old])) for new, old in enumerate(used)})
        return _Term(renumbered, tuple(_unexpanded(operands[at]) for at in used))

    @property
    def shape(self) -> Sizes:
        return broadcast_shape([shape_of(each) for each in self.sources])

    def node(self, b: Builder) -> Node:
        return b.map_reduce(self.formula, self.sources, self.shape)


@dataclass(frozen=True)
class Gate:
    """The positions that a formula does not multiply by zero or replace, as masked pooling does."""

    is_open: _Term
    leaks_nan: bool
    term: Formula = field(compare=False)
    guarded: Formula = field(compare=False)  # the same term, but with no use of what lies behind a closed gate

    def positions(self, b: Builder, length: Size) -> Node:
        return b.reshape(self.is_open.node(b), self.is_open.shape[:2])


@dataclass(frozen=True)
class Picked:
    """One position of each sequence, which a tensor names."""

    index: _Term
    leaks_nan: ClassVar = False

    def positions(self, b: Builder, length: Size) -> Node:
        def is_picked(index: Formula, position: Formula, count: Formula) -> Formula:
            return index.eq(position) | (index + count).eq(position)

        index, count = b.reshape(self.index.node(b), (self.index.shape[0], 1)), b.scalar(length, torch.int64)
        return b.map(is_picked, index, b.counting(length), count, dtype=_BOOL, working=torch.int64)


Filter = Visible | Sliced | Gate | Picked


def _unexpanded(x: Node, keeping: int | None = None) -> Node:
    source = ViewArgs(x).x if x.target is movement.expand else x
    is_alike = len(shape_of(source)) == len(shape_of(x))
    return source if is_alike and (keeping is None or shape_of(source)[keeping] == shape_of(x)[keeping]) else x


def _gate_at(term: Formula, at: int, args: MapReduceArgs, early: Collection[Node]) -> Gate | None:
    """If the term ignores operand `at` wherever a condition on the position fails."""

    def reads(each: Formula) -> bool:
        return any(part.op == "operand" and part.detail == at for part in each.terms)

    readers = [place for place, each in enumerate(term.args) if reads(each)]
    if term.op not in ("mul", "where") or len(readers) != 1 or not term.dtype.is_floating_point:
        return None
    behind = term.args[readers[0]]
    if (behind.uses(*REDUCTIONS) and args.axes != (2,)) or behind.uses("take", "nonzero"):
        return None
    if term.op == "mul":
        if not stays_finite(behind, args.operands):
            return None
        factor = term.args[1 - readers[0]]
        condition, guarded = factor.ne(0), factor * select(factor.ne(0), behind, 0)
    elif readers[0]:
        condition, guarded = term.args[0] if readers[0] == 1 else ~term.args[0], term
    else:
        return None
    is_open = _Term.of(condition, args.operands, early)
    return Gate(is_open, term.op == "mul", term, guarded) if is_open and is_open.shape == (*args.shape[:2], 1) else None


def gates_of(node: Node, early: Collection[Node]) -> dict[int, list[Gate]]:
    """For each operand of a formula that reaches its result only through gates."""
    args, found = MapReduceArgs(node), {}
    late = [at for at, source in enumerate(args.operands) if source not in early]
    if len(args.shape) != 3 or args.shape[1] == 1 or len(late) == len(args.operands):
        return {}
    for at in late:
        gates: list[Gate] = []
        pending, seen = [args.formula], set[Formula]()
        while pending:
            term = pending.pop()
            if (term.op, term.detail) == ("operand", at) or (term.op == "take" and term.detail[0] == at):
                break
            if gate := _gate_at(term, at, args, early):
                gates.append(gate)
            else:
                pending += [each for each in term.args if each not in seen]
                seen.update(term.args)
        else:
            found[at] = gates
    return found


def picks_of(node: Node, early: Collection[Node]) -> dict[int, tuple[tuple[int, int], Picked]]:
    """For each table of a formula that gives one position of each sequence. Also its axes of batch and position."""
    args, found = MapReduceArgs(node), {}
    takes = [term for term in args.formula.terms if term.op == "take"]
    for take in takes:
        at, indices = take.detail[0], [_Term.of(each, args.operands, early) for each in take.args]
        table, picked = shape_of(args.operands[at]), indices[-1]
        one_each = (args.shape[0], *[1] * (len(args.shape) - 1))
        if sum(each.detail[0] == at for each in takes) > 1 or picked is None or picked.shape != one_each:
            continue
        if len(indices) == 1 and len(table) == len(args.shape) + 1 and table[1] == args.shape[0]:  # `gather`
            found[at] = (1, 0), Picked(picked)
        elif len(indices) == 2 and table[0] == args.shape[0] and indices[0] and _counts(indices[0], one_each):
            found[at] = (0, 1), Picked(picked)
    return found


def _counts(term: _Term, shape: Sizes) -> bool:
    """Whether it is 0, 1, 2 and so on."""
    source = term.sources[0]
    source = ViewArgs(source).x if source.target is movement.reshape else source
    return term.formula.op == "operand" and term.shape == shape and source.target is torch.ops.aten.arange.default

"""Whether a formula keeps finite values finite, overflow aside. In eager, NaN would spread from the padding."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from torch.fx import Node

from ..._codegen.formula import Formula
from ..._ir import compute, movement
from ..._ir.arguments import MapReduceArgs, ViewArgs
from ..._ir.graph import Level, level_of, number_of

_MOST_DEPTH = 4  # nodes to look back through


class _Sign(enum.IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


_NEVER_NEGATIVE = ("abs", "exp", "sigmoid", "normal_cdf")
_KEEP_SIGN = ("sqrt", "mean", "sum", "amax", "amin", "log1p", "tanh", "unless_infinite", "finite")
_LEAST_ARGUMENT = {
    **dict.fromkeys(("log", "log2", "log10", "pow"), _Sign.POSITIVE),
    **dict.fromkeys(("sqrt", "log1p"), _Sign.NOT_NEGATIVE),
}
_HAVE_GAPS = ("fmod", "asin", "acos", "acosh", "atanh")


class _Signs:
    def __init__(self, operands: Sequence[Node | None], depth: int = _MOST_DEPTH) -> None:
        self._operands, self._depth = operands, depth

    def __call__(self, formula: Formula) -> _Sign:
        return formula.fold(self._of_term)

    def number(self, term: Formula) -> float | None:
        source = self._operands[term.detail] if term.op == "operand" else None
        return term.detail if term.op == "constant" else number_of(source) if source else None

    def is_fixed(self, term: Formula) -> bool:
        """So the same at the live positions, where any NaN will show."""
        sources = [self._operands[each.detail] for each in term.terms if each.op == "operand"]
        return all(source is not None and level_of(source) is Level.CONSTANT for source in sources)

    def _of_term(self, term: Formula, signs: list[_Sign]) -> _Sign:
        if (number := self.number(term)) is not None:
            return _Sign((number >= 0) + (number > 0))
        if term.op == "operand":
            return self._of_node(self._operands[term.detail])
        if term.op in _KEEP_SIGN or (term.op == "cast" and term.dtype.is_floating_point):
            return signs[0]
        if term.op in ("maximum", "at_least") or (term.op == "add" and min(signs)):
            return max(signs)
        is_product = term.op in ("mul", "div") and (min(signs) or term.args[0] is term.args[1])
        return _Sign.NOT_NEGATIVE if is_product or term.op in _NEVER_NEGATIVE else _Sign.ANY

    def _of_node(self, node: Node | None) -> _Sign:
        while node is not None and node.target in movement.VIEWS:
            node = ViewArgs(node).x
        if node is None or node.target is not compute.map_reduce or not self._depth:
            return _Sign.ANY
        return _Signs(MapReduceArgs(node).operands, self._depth - 1)(MapReduceArgs(node).formula)


def stays_finite(formula: Formula, operands: Sequence[Node | None]) -> bool:
    """None stands for a contraction's sum."""
    signs = _Signs(operands)
    for term in formula.terms:
        if term.op in _HAVE_GAPS or not math.isfinite(signs.number(term) or 0):
            return False
        argument, least = (term.args[1], _Sign.POSITIVE) if term.op == "div" else (None, _LEAST_ARGUMENT.get(term.op))
        argument = argument or (term.args[0] if least else None)
        if argument and least and not signs.is_fixed(argument) and signs(argument) < least:
            return False
    return True

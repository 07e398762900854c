"""Moves the scale of an int8 layer's result into the constants that its epilogue already has."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .._codegen.formula import Formula, apply, number, operand
from .._ir import compute
from .._ir.arguments import ContractionArgs
from .._ir.graph import dtype_of, erase_unused, is_constant, nodes_of
from .lowering.builder import Builder

_F32 = torch.float32
_ZERO = number(0, _F32)


class _WouldCost(Exception):
    """The term has no constant that could take the scale."""


class _Scaler:
    """Writes terms times a positive constant, with no more arithmetic than they had."""

    def __init__(self, b: Builder, operands: list[Node], scale: Node) -> None:
        self.operands, self._b, self._scale = operands, b, scale

    def is_fixed(self, term: Formula) -> bool:
        return term.op == "operand" and term.detail > 0 and is_constant(self.operands[term.detail - 1])

    def _constant(self, term: Formula, offset: float) -> Formula:
        value = term.detail if term.op == "constant" else self.operands[term.detail - 1]
        self.operands.append(self._b.map(lambda s, v: s * v + offset, self._scale, value, dtype=_F32))
        return operand(len(self.operands), _F32)

    def scaled(self, term: Formula, offset: float = 0) -> Formula:
        """term * scale + offset"""
        if term is _ZERO and not offset:
            return term
        if term.dtype == _F32 and (term.op == "constant" or self.is_fixed(term)):
            return self._constant(term, offset)
        a, b, c = (*term.args, term, term, term)[:3]
        if term.op == "fma" and self.is_fixed(b):
            return apply("fma", a, self.scaled(b), self.scaled(c, offset))
        if term.op == "add":
            product, rest = (a, b) if a.op == "mul" else (b, a)
            if product.op == "mul":
                return self.scaled(apply("fma", *product.args, rest), offset)
        if term.op in ("at_least", "at_most"):
            return apply(term.op, self.scaled(a, offset), self.scaled(b, offset))
        if term.op == "finite":
            return apply(term.op, self.scaled(a, offset))
        raise _WouldCost


def fold_result_scales(graph: Graph) -> None:
    for layer in nodes_of(graph, compute.linear, compute.conv):
        args = ContractionArgs(layer)
        epilogue, operands = args.epilogue, args.operands
        if epilogue.op != "byte" or epilogue.args[0].op != "fma":
            continue
        value, scale, zero = epilogue.args[0].args
        if scale.op != "operand" or zero.op != "constant" or not is_constant(operands[scale.detail - 1]):
            continue
        with graph.inserting_before(layer):
            scaler = _Scaler(Builder(graph, layer, "to int8"), list(operands), operands[scale.detail - 1])
            try:
                value = scaler.scaled(value, zero.detail)
            except _WouldCost:
                value = epilogue.args[0]
        formula = Formula("byte", torch.uint8, (_without_floor(value),))
        used = sorted({term.detail for term in formula.terms if term.op == "operand"} - {0})
        kept = [scaler.operands[position - 1] for position in used]
        moves = {old: operand(new, dtype_of(kept[new - 1])) for new, old in enumerate(used, 1)}
        args.epilogue, args.operands = formula.substitute(moves), kept
        for source in scaler.operands:
            erase_unused(source)


def _without_floor(value: Formula) -> Formula:
    """A byte saturates at zero by itself."""
    if value.op == "at_most":
        return apply("at_most", _without_floor(value.args[0]), value.args[1])
    return value.args[0] if value.op == "at_least" and value.args[1] is _ZERO else value

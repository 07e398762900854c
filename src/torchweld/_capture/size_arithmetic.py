"""Remembers arithmetic on symbolic sizes for one trace. Repeated layers ask for the same few results many times."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import sympy
from torch.fx.experimental.sym_node import SymNode

OPERATIONS = (
    *("add", "sub", "mul", "floordiv", "int_floordiv", "sym_max", "sym_min"),
    *("eq", "ne", "lt", "le", "gt", "ge", "sym_and", "sym_or"),
)
QUESTIONS = ["guard_bool", "guard_or_false", "guard_or_true", "expect_true", "statically_known_true"]

Operation = Callable[[SymNode, SymNode], SymNode]
Question = Callable[[SymNode, str, int], bool]


def remembering(operation: Operation) -> Operation:
    known: dict[Hashable, SymNode] = {}

    def remembered(a: SymNode, b: SymNode) -> SymNode:
        if type(b) is not SymNode:
            return operation(a, b)
        key = a.expr, b.expr, a.pytype, b.pytype, id(a.shape_env)
        return known.get(key) or known.setdefault(key, operation(a, b))

    return remembered


def answering_constants(question: Question) -> Question:
    """Most conditions have come out true or false already."""

    def answered(condition: SymNode, *place: str | int) -> bool:
        expression = condition.expr
        is_constant = expression is sympy.true or expression is sympy.false
        return expression is sympy.true if is_constant else question(condition, *place)  # type: ignore[arg-type]

    return answered

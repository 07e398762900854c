"""Formulas: what an elementwise chain computes, as data. They may reduce along a row and look values up."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch

REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")
HALF_DTYPES = (torch.float16, torch.bfloat16)
DTYPES = (torch.float32, *HALF_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

Term: TypeAlias = "Formula | int | float"
_T = TypeVar("_T")


def _operator(op: str, swap: bool = False) -> Callable[[Formula, Term], Formula]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Formula:
    """A node of an expression. Equal nodes are one object, so a formula is cheap to hash and shares its parts.

    | op | args | detail |
    | "operand" | | its position among the operands |
    | "constant" | | the number |
    | "take" | indices | (operand's position, whether negative indices wrap) |
    | "cast", one of REDUCTIONS or a primitive | its inputs | |
    """

    op: str
    dtype: torch.dtype
    args: tuple[Formula, ...]
    detail: Any

    _known: ClassVar[weakref.WeakValueDictionary[Any, Formula]] = weakref.WeakValueDictionary()
    _lock = threading.Lock()

    def __new__(cls, op: str, dtype: torch.dtype, args: tuple[Formula, ...] = (), detail: Any = None) -> Formula:
        key = op, dtype, args, repr(detail)
        if (known := cls._known.get(key)) is not None:
            return known
        fresh = super().__new__(cls)
        fresh.op, fresh.dtype, fresh.args, fresh.detail = op, dtype, args, detail
        with cls._lock:
            return cls._known.setdefault(key, fresh)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("lt", True), _operator("le", True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Formula:
        return apply("neg", self)

    def __invert__(self) -> Formula:
        return apply("not", self)

    def to(self, dtype: torch.dtype) -> Formula:
        return self if dtype == self.dtype else Formula("cast", dtype, (self,))

    @functools.cached_property
    def _below(self) -> tuple[Formula, ...]:
        return tuple(dict.fromkeys(term for arg in self.args for term in arg.terms))

    @property
    def terms(self) -> tuple[Formula, ...]:
        """Every node once, inputs before their readers."""
        return (*self._below, self)

    def uses(self, *ops: str) -> bool:
        return any(term.op in ops for term in self.terms)

    def fold(self, visit: Callable[[Formula, list[_T]], _T], known: Mapping[Formula, _T] | None = None) -> _T:
        """Evaluates bottom up, each node once, and nothing below a known one."""
        return self._fold_into(dict(known or {}), visit)

    def _fold_into(self, results: dict[Formula, _T], visit: Callable[[Formula, list[_T]], _T]) -> _T:
        if self not in results:
            results[self] = visit(self, [arg._fold_into(results, visit) for arg in self.args])
        return results[self]

    def substitute(self, operands: Mapping[int, Formula], terms: Mapping[Formula, Formula] | None = None) -> Formula:
        """Replaces operands by position, and whole terms. The source of a `take` can only become another operand."""

        def visit(term: Formula, args: list[Formula]) -> Formula:
            if term.op == "operand":
                return operands.get(term.detail, term)
            if term.op == "take" and term.detail[0] in operands:
                return Formula("take", term.dtype, tuple(args), (operands[term.detail[0]].detail, *term.detail[1:]))
            return Formula(term.op, term.dtype, tuple(args), term.detail)

        return self.fold(visit, terms)

    def __repr__(self) -> str:
        names = {term: f"t{i}" for i, term in enumerate(self.terms)}
        parts = []
        for term, name in names.items():
            inputs = [names[arg] for arg in term.args] + ([] if term.detail is None else [repr(term.detail)])
            parts.append(f"{name}={term.op}({', '.join(inputs)})")
        return f"<{'; '.join(parts)}>"


def operand(position: int, dtype: torch.dtype) -> Formula:
    return Formula("operand", dtype, detail=position)


def number(value: float, dtype: torch.dtype) -> Formula:
    return Formula("constant", dtype, detail=float(value) if dtype.is_floating_point else int(value))


def apply(op: str, *terms: Term) -> Formula:
    """A primitive or a reduction. Its inputs share one dtype, which Python numbers take on."""
    dtype = next(term.dtype for term in terms if isinstance(term, Formula))
    args = tuple(term if isinstance(term, Formula) else number(term, dtype) for term in terms)
    return Formula(op, torch.bool if op in ("lt", "le", "eq", "ne") else dtype, args)


def select(condition: Formula, if_true: Term, if_false: Term) -> Formula:
    choices = apply("where", if_true, if_false)
    return Formula("where", choices.dtype, (condition, *choices.args))

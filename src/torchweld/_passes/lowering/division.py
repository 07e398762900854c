"""Formulas for quotients and remainders, rounded as torch rounds them."""

from __future__ import annotations

import torch

from ..._codegen.formula import Formula, Term, apply, number, select


def as_formulas(x: Term, y: Term) -> tuple[Formula, Formula]:
    dtype = next(term.dtype for term in (x, y) if isinstance(term, Formula))
    first, second = (term if isinstance(term, Formula) else number(term, dtype) for term in (x, y))
    return first, second


def _is_plain_divisor(y: Formula) -> bool:
    return y.op == "constant" and 0 < y.detail <= torch.iinfo(y.dtype).max


def _without_traps(y: Formula) -> Formula:
    """The CPU traps on a divisor of 0, and on -1 under the least integer. Callers make up for the latter."""
    if _is_plain_divisor(y):
        return y
    return apply("nonzero", select(y.eq(-1), 1, y) if y.dtype.is_signed else y)


def _truncated_quotient(x: Formula, y: Formula) -> Formula:
    quotient = apply("quotient", x, _without_traps(y))
    return select(y.eq(-1), -x, quotient) if y.dtype.is_signed and not _is_plain_divisor(y) else quotient


def fmod(dividend: Term, divisor: Term) -> Formula:
    x, y = as_formulas(dividend, divisor)
    return apply("fmod", x, y if y.dtype.is_floating_point else _without_traps(y))


def _overshoots(rest: Formula, y: Formula) -> Formula:
    """Whether truncation went one past the floor."""
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def remainder(dividend: Term, divisor: Term) -> Formula:
    x, y = as_formulas(dividend, divisor)
    rest = fmod(x, y)
    return select(_overshoots(rest, y), rest + y, rest)


def divide(dividend: Term, divisor: Term, rounding_mode: str | None = None) -> Formula:
    x, y = as_formulas(dividend, divisor)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "trunc":
        return apply("trunc", x / y) if x.dtype.is_floating_point else _truncated_quotient(x, y)
    rest = fmod(x, y)
    excess = _overshoots(rest, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return _truncated_quotient(x, y) - excess
    # As Python does: from the remainder, which is exact where the quotient is not.
    near = (x - rest) / y - excess
    floor = apply("floor", near)
    return select(y.eq(0), x / y, apply("copysign", select(near - floor > 0.5, floor + 1, floor), x / y))

"""The table of elementwise primitives: each one's torch definition beside its vector code."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from . import vector_math
from .control import fault_if
from .formula import Formula
from .values import Value, constant, fma, intrinsic, larger, nearest_byte, side_by_side, smaller, where


@dataclass(frozen=True)
class Primitive:
    definition: Callable[..., torch.Tensor]
    emit: Callable[..., Value]
    cost: int = 1  # roughly, in instructions: fusion does not repeat dear work


def _either(for_bool: Callable[[Value, Value], Value], other: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: for_bool(a, b) if a.dtype == torch.bool else other(a, b)


def _fmod(a: Value, b: Value) -> Value:
    return vector_math.libm("fmodf", a, b) if a.dtype.is_floating_point else a % b


def _checked_finite(x: torch.Tensor) -> torch.Tensor:
    if not x.isfinite().all():
        raise ValueError("an int8 layer's input holds NaN or infinity")
    return x


_FROM_LIBM = ("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "pow", "hypot")
_VECTORISED = ("exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "sigmoid", "erf", "sin", "cos")
LONG_CHAINS = ("exp", "expm1", "tanh", "sigmoid", "erf", "normal_cdf")
CHAINS_AT_ONCE = 4  # more would spill from sixteen registers

PRIMITIVES = {
    "add": Primitive(operator.add, _either(operator.or_, operator.add)),
    "sub": Primitive(operator.sub, operator.sub),
    "mul": Primitive(operator.mul, operator.mul),
    "div": Primitive(operator.truediv, operator.truediv, 4),
    # An integer divisor is never 0 or -1, since those can trap.
    "nonzero": Primitive(lambda x: x, lambda x: where(x.eq(0), 1, x), 2),  # `emit_term` reports a zero
    "quotient": Primitive(partial(torch.div, rounding_mode="trunc"), operator.floordiv, 8),
    "fmod": Primitive(torch.fmod, _fmod, 100),
    "fma": Primitive(lambda a, b, c: a * b + c, fma),
    "byte": Primitive(lambda x: x.nan_to_num().round().clamp(0, 255).to(torch.uint8), nearest_byte, 4),
    "finite": Primitive(_checked_finite, lambda x: x, 2),  # `emit_term` adds the check
    "unless_infinite": Primitive(lambda x, _: x, lambda x, _: x, 2),  # `emit_term` checks the second
    "neg": Primitive(operator.neg, operator.neg),
    "abs": Primitive(torch.abs, abs),
    "and": Primitive(operator.and_, operator.and_),
    "or": Primitive(operator.or_, operator.or_),
    "xor": Primitive(operator.xor, operator.xor),
    "shift_left": Primitive(operator.lshift, operator.lshift),
    "shift_right": Primitive(operator.rshift, operator.rshift),
    "not": Primitive(operator.invert, operator.invert),
    "lt": Primitive(operator.lt, operator.lt),
    "le": Primitive(operator.le, operator.le),
    "eq": Primitive(operator.eq, Value.eq),
    "ne": Primitive(operator.ne, Value.ne),
    "where": Primitive(torch.where, where),
    "maximum": Primitive(torch.maximum, vector_math.maximum, 3),
    "minimum": Primitive(torch.minimum, vector_math.minimum, 3),
    # With a bound that is known not to be NaN, one instruction keeps the other side's NaN.
    "at_least": Primitive(torch.maximum, lambda x, bound: larger(bound, x)),
    "at_most": Primitive(torch.minimum, lambda x, bound: smaller(bound, x)),
    "copysign": Primitive(torch.copysign, partial(intrinsic, "copysign")),
    "sqrt": Primitive(torch.sqrt, partial(intrinsic, "sqrt"), 4),
    "floor": Primitive(torch.floor, partial(intrinsic, "floor")),
    "ceil": Primitive(torch.ceil, partial(intrinsic, "ceil")),
    "trunc": Primitive(torch.trunc, partial(intrinsic, "trunc")),
    "round": Primitive(torch.round, partial(intrinsic, "rint")),
    "normal_cdf": Primitive(torch.special.ndtr, vector_math.normal_cdf, 20),
    **{name: Primitive(getattr(torch, name), getattr(vector_math, name), 20) for name in _VECTORISED},
    **{name: Primitive(getattr(torch, name), partial(vector_math.libm, f"{name}f"), 300) for name in _FROM_LIBM},
}


def emit_term(term: Formula, args: list[Value], mask: Value | None) -> Value:
    """The code of a constant, a cast or a primitive. Kernels supply operands, look-ups and reductions."""
    if term.op == "constant":
        return constant(term.detail, term.dtype)
    if term.op == "cast":
        return args[0].to(term.dtype)
    if term.op == "finite":
        fault_if(~(abs(args[0]) < math.inf), mask)
    if term.op == "unless_infinite":
        fault_if(args[1].eq(math.inf), mask)
    if term.op == "nonzero":
        fault_if(args[0].eq(0), mask)
    return PRIMITIVES[term.op].emit(*args)


def emit_terms(term: Formula, args: Sequence[list[Value]], masks: Sequence[Value | None]) -> list[Value]:
    """For several vectors. Alone, a long chain of dependent instructions leaves most of the core idle."""
    if term.op not in LONG_CHAINS or args[0][0].lanes == 1:
        return [emit_term(term, each, mask) for each, mask in zip(args, masks)]
    vectors = [each[0] for each in args]
    groups = (vectors[at : at + CHAINS_AT_ONCE] for at in range(0, len(vectors), CHAINS_AT_ONCE))
    return [value for group in groups for value in side_by_side(PRIMITIVES[term.op].emit, group)]


def cost_of(formula: Formula) -> int:
    return sum(PRIMITIVES[term.op].cost if term.op in PRIMITIVES else 8 * (term.op == "take") for term in formula.terms)

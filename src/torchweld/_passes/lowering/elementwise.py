"""Each elementwise operator as a formula. Inputs arrive in the dtype that torch computes in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import Node

from ..._codegen.formula import Formula, Term, apply, select
from ..._fused.graph import dtype_of, shape_of
from .builder import Builder, Declined, lowers, working_dtype

aten = torch.ops.aten


def _scaled(x: Term, factor: Term) -> Term:
    return x if isinstance(factor, (int, float)) and factor == 1 else x * factor


def _clamp(x: Formula, low: Term | None = None, high: Term | None = None) -> Formula:
    for bound, general, quick in ((low, "maximum", "at_least"), (high, "minimum", "at_most")):
        if bound is not None:
            x = apply(general if isinstance(bound, Formula) or math.isnan(bound) else quick, x, bound)
    return x


def _is_float(*terms: Term) -> bool:
    return any(isinstance(term, Formula) and term.dtype.is_floating_point for term in terms)


def _safe_divisor(x: Term, divisor: Term) -> Term:
    if not _is_float(x, divisor) and (isinstance(divisor, Formula) or not 0 < divisor <= torch.iinfo(x.dtype).max):  # type: ignore[union-attr, operator]
        raise Declined("an integer divisor that is not a positive number might trap")
    return divisor


def _remainder(x: Term, y: Term) -> Formula:
    rest = apply("fmod", x, _safe_divisor(x, y))
    negative = (rest < 0) ^ (y < 0) if isinstance(y, Formula) else rest > 0 if y < 0 else rest < 0
    return select(rest.ne(0) & negative, rest + y, rest)


def _divide(x: Term, y: Term, rounding_mode: str | None = None) -> Formula:
    if rounding_mode is None:
        return apply("div", x, y)
    if not _is_float(x, y):
        quotient = apply("quotient", x, _safe_divisor(x, y))
        return quotient if rounding_mode == "trunc" else select(apply("fmod", x, y) < 0, quotient - 1, quotient)
    if rounding_mode == "trunc":
        return apply("trunc", apply("div", x, y))
    # As Python does: from the remainder, which is exact where the quotient is not.
    rest = apply("fmod", x, y)
    exact = apply("round", (x - rest) / y) - _remainder(x, y).ne(rest).to(rest.dtype)
    return select(apply("eq", y, 0) if isinstance(y, Formula) else apply("eq", rest, rest) & (y == 0), x / y, exact)


def _power(x: Term, exponent: Term) -> Formula:
    if isinstance(x, Formula) and not isinstance(exponent, Formula):
        if exponent in (0.5, -0.5):
            return apply("sqrt", x) if exponent > 0 else 1 / apply("sqrt", x)
        if exponent in (1, 2, 3, 4, -1, -2):
            product = functools.reduce(operator.mul, [x] * int(abs(exponent)))
            return product if exponent > 0 else 1 / product
    if not _is_float(x, exponent):
        raise Declined("no kernel for this integer power")
    return apply("pow", x, exponent)


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "tanh":
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _softplus(x: Formula, beta: Term = 1, threshold: Term = 20) -> Formula:
    scaled: Any = _scaled(x, beta)
    return select(scaled > threshold, x, apply("log1p", apply("exp", scaled)) / beta)


def _elu(x: Formula, alpha: Term = 1, scale: Term = 1, input_scale: Term = 1) -> Formula:
    return select(x > 0, _scaled(x, scale), _scaled(apply("expm1", _scaled(x, input_scale)), alpha * scale))


def _rounding(name: str) -> Callable[[Formula], Formula]:
    return lambda x: apply(name, x) if _is_float(x) else x


def _sign(x: Formula) -> Formula:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


_SAME_NAME = """exp expm1 log log1p tanh sigmoid erf erfc sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh
    sqrt neg abs maximum minimum mul copysign hypot"""

# These compute in their result's dtype.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): partial(apply, name) for name in _SAME_NAME.split()},
    **{getattr(aten, name).default: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    aten.add: lambda x, y, alpha=1: x + _scaled(y, alpha),
    aten.sub: lambda x, y, alpha=1: x - _scaled(y, alpha),
    aten.rsub: lambda x, y, alpha=1: y - _scaled(x, alpha),
    aten.div: _divide,
    aten.floor_divide: partial(_divide, rounding_mode="floor"),
    aten.remainder: _remainder,
    aten.fmod: lambda x, y: apply("fmod", x, _safe_divisor(x, y)),
    aten.pow: _power,
    aten.reciprocal: lambda x: 1 / x,
    aten.rsqrt: lambda x: 1 / apply("sqrt", x),
    aten.exp2: lambda x: apply("pow", 2, x),
    aten.log2: lambda x: apply("log", x) / math.log(2),
    aten.log10: lambda x: apply("log", x) / math.log(10),
    aten.sign: _sign,
    aten.sgn: _sign,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.relu: lambda x: _clamp(x, 0),
    aten.hardtanh: lambda x, low=-1, high=1: _clamp(x, low, high),
    aten.hardsigmoid: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.hardswish: lambda x: x * _clamp(x + 3, 0, 6) / 6,
    aten.leaky_relu: lambda x, slope=0.01: select(x > 0, x, x * slope),
    aten.elu: _elu,
    aten.gelu: _gelu,
    aten.silu: lambda x: x * apply("sigmoid", x),
    aten.softplus: _softplus,
    aten.mish: lambda x: x * apply("tanh", _softplus(x)),
}

# These give booleans, and compute in the dtype that their inputs promote to.
_PREDICATES: dict[Any, Callable[..., Any]] = {
    aten.lt: operator.lt,
    aten.le: operator.le,
    aten.gt: operator.gt,
    aten.ge: operator.ge,
    aten.eq: Formula.eq,
    aten.ne: Formula.ne,
    aten.isnan: lambda x: x.ne(x),
    aten.isinf: lambda x: apply("abs", x.to(torch.float32)).eq(math.inf),
    aten.logical_not: lambda x: ~x.to(torch.bool),
    aten.logical_and: lambda x, y: x.to(torch.bool) & y.to(torch.bool),
    aten.logical_or: lambda x, y: x.to(torch.bool) | y.to(torch.bool),
    aten.logical_xor: lambda x, y: x.to(torch.bool) ^ y.to(torch.bool),
}


def _arithmetic(function: Callable[..., Formula], b: Builder, *args: Any, **kwargs: Any) -> Node:
    def with_keywords(*terms: Any) -> Formula:
        return function(*terms[: len(args)], **dict(zip(kwargs, terms[len(args) :])))

    return b.map(with_keywords, *args, *kwargs.values())


def _example(value: Any) -> Any:
    if isinstance(value, Node):
        return torch.empty([1] * len(shape_of(value)), dtype=dtype_of(value), device="meta")
    return (1 if value.is_integer else 1.0) if isinstance(value, sympy.Basic) else value


def _predicate(function: Callable[..., Formula], b: Builder, x: Node, *other: Any) -> Node:
    common = torch.result_type(_example(x), _example(other[0])) if other else dtype_of(x)
    if common == torch.float64:
        raise Declined(f"no kernel for {common}")
    working = working_dtype(common)
    if working != common:
        other = tuple(torch.tensor(y, dtype=common).item() if isinstance(y, (int, float)) else y for y in other)

    def rounded(*terms: Any) -> Formula:
        return function(*(term.to(working) if isinstance(term, Formula) else term for term in terms))

    return b.map(rounded, x, *other, working=common)


for _op, _function in _ARITHMETIC.items():
    lowers(_op)(partial(_arithmetic, _function))
for _op, _function in _PREDICATES.items():
    lowers(_op)(partial(_predicate, _function))


@lowers(aten.where.self)
def where(b: Builder, condition: Node, if_true: Any, if_false: Any) -> Node:
    return b.map(lambda test, x, y: select(test.to(torch.bool), x, y), condition, if_true, if_false)


@lowers(aten.masked_fill)
def masked_fill(b: Builder, x: Node, mask: Node, value: Any) -> Node:
    # As a tensor, a value that does not fit the dtype raises eager's error.
    return where(b, mask, value if isinstance(value, Node) else b.scalar(value, b.result.dtype), x)


@lowers(aten._to_copy)
def convert(b: Builder, x: Node, **_: Any) -> Node:
    return b.cast(x, b.result.dtype)

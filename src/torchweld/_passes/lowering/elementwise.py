"""Each elementwise operator as a formula. Inputs arrive in the dtype that torch computes in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..._codegen.formula import HALF_DTYPES, Formula, Term, apply, select
from ..._ir.graph import dtype_of
from .builder import Builder, Declined, lowers, working_dtype
from .division import as_formulas, divide, fmod, remainder
from .dry_run import dry_run, miniature

aten = torch.ops.aten
_ROUND_THEIR_NUMBERS = (aten.add, aten.sub, aten.rsub)  # to half, beside a half tensor


def _scaled(x: Term, factor: Term) -> Term:
    return x if isinstance(factor, (int, float)) and factor == 1 else x * factor


def _clamp(x: Formula, low: Term | None = None, high: Term | None = None) -> Formula:
    for bound, general, quick in ((low, "maximum", "at_least"), (high, "minimum", "at_most")):
        if bound is not None:
            x = apply(general if isinstance(bound, Formula) or math.isnan(bound) else quick, x, bound)
    return x


def _is_float(*terms: Term) -> bool:
    return any(isinstance(term, Formula) and term.dtype.is_floating_point for term in terms)


def _whole_power(x: Formula, exponent: int) -> Formula:
    if exponent < 2:
        return x if exponent else x * 0 + 1
    half = _whole_power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def _shift(name: str, value: Term, amount: Term) -> Formula:
    """An amount that is negative or too large shifts every bit out."""
    x, bits = as_formulas(value, amount)
    emptied = x * 0 if name == "shift_left" else -(x < 0).to(x.dtype)
    return select((bits >= 0) & (bits < 8 * x.dtype.itemsize), apply(name, x, bits), emptied)


def _power(x: Term, exponent: Term) -> Formula:
    if isinstance(x, Formula) and not isinstance(exponent, Formula):
        if exponent in (0.5, -0.5):
            return apply("sqrt", x) if exponent > 0 else 1 / apply("sqrt", x)
        if exponent in (1, 2, 3, 4, -1, -2):
            product = functools.reduce(operator.mul, [x] * int(abs(exponent)))
            return product if exponent > 0 else 1 / product
        if not _is_float(x) and exponent >= 0:
            return _whole_power(x, int(exponent))
    if not _is_float(x, exponent):
        raise Declined("no kernel for this integer power")
    return apply("pow", x, exponent)


def gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "tanh":
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))
    return x * apply("normal_cdf", x)


def _softplus(x: Formula, beta: Term = 1, threshold: Term = 20) -> Formula:
    scaled: Any = _scaled(x, beta)
    return select(scaled > threshold, x, apply("log1p", apply("exp", scaled)) / beta)


def _elu(x: Formula, alpha: Term = 1, scale: Term = 1, input_scale: Term = 1) -> Formula:
    return select(x > 0, _scaled(x, scale), _scaled(apply("expm1", _scaled(x, input_scale)), alpha * scale))


def _rounding(name: str) -> Callable[[Formula], Formula]:
    return lambda x: apply(name, x) if _is_float(x) else x


def _sign(x: Formula) -> Formula:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


_SAME_NAME = """exp expm1 log log2 log10 log1p tanh sigmoid erf erfc sin cos tan asin acos atan atan2 sinh cosh asinh
    acosh atanh sqrt neg abs maximum minimum mul copysign hypot"""

# These compute in their result's dtype.
_ARITHMETIC: dict[object, Callable[..., Formula]] = {
    **{getattr(aten, name): partial(apply, name) for name in _SAME_NAME.split()},
    **{getattr(aten, name).default: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    aten.add: lambda x, y, alpha=1: x + _scaled(y, alpha),
    aten.sub: lambda x, y, alpha=1: x - _scaled(y, alpha),
    aten.rsub: lambda x, y, alpha=1: y - _scaled(x, alpha),
    aten.div: divide,
    aten.floor_divide: partial(divide, rounding_mode="floor"),
    aten.remainder: remainder,
    aten.fmod: fmod,
    aten.pow: _power,
    aten.reciprocal: lambda x: 1 / x,
    aten.rsqrt: lambda x: 1 / apply("sqrt", x),
    aten.exp2: lambda x: apply("pow", 2, x),
    aten.sign: _sign,
    aten.sgn: _sign,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
    **dict.fromkeys((aten.bitwise_left_shift, aten.__lshift__), partial(_shift, "shift_left")),
    **dict.fromkeys((aten.bitwise_right_shift, aten.__rshift__), partial(_shift, "shift_right")),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.relu: lambda x: _clamp(x, 0),
    aten.hardtanh: lambda x, low=-1, high=1: _clamp(x, low, high),
    aten.hardsigmoid: lambda x: _clamp(x + 3, 0, 6) / 6,
    aten.hardswish: lambda x: x * _clamp(x + 3, 0, 6) / 6,
    aten.leaky_relu: lambda x, slope=0.01: select(x > 0, x, x * slope),
    aten.elu: _elu,
    aten.gelu: gelu,
    aten.silu: lambda x: x * apply("sigmoid", x),
    aten.softplus: _softplus,
    aten.mish: lambda x: x * apply("tanh", _softplus(x)),
}

# These give booleans, and compute in the dtype that their inputs promote to.
_PREDICATES: dict[object, Callable[..., Formula]] = {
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


def _rounded(values: Sequence[object], dtype: torch.dtype) -> tuple[object, ...]:
    return tuple(
        torch.tensor(v, dtype=dtype, device="cpu").item() if isinstance(v, (int, float)) else v for v in values
    )


def _arithmetic(function: Callable[..., Formula], b: Builder, *args: object, **kwargs: object) -> Node:
    def with_keywords(*terms: object) -> Formula:
        return function(*terms[: len(args)], **dict(zip(kwargs, terms[len(args) :])))

    dry_run(b, *args, **kwargs)
    if b.result.dtype in HALF_DTYPES:
        packet = b.operator.overloadpacket
        if packet in (aten.remainder, aten.fmod, aten.floor_divide) or kwargs.get("rounding_mode"):
            raise Declined("in a half dtype, torch's own rounding decides the whole part")
        if packet in _ROUND_THEIR_NUMBERS:
            args = (*_rounded(args[:2], b.result.dtype), *args[2:])
    return b.map(with_keywords, *args, *kwargs.values())


def _predicate(function: Callable[..., Formula], b: Builder, x: Node, *other: object) -> Node:
    dry_run(b, x, *other)
    common = torch.result_type(miniature(x), miniature(other[0])) if other else dtype_of(x)
    if common == torch.float64:
        raise Declined(f"no kernel for {common}")
    working = working_dtype(common)
    if working != common:
        other = _rounded(other, common)

    def rounded(*terms: object) -> Formula:
        return function(*(term.to(working) if isinstance(term, Formula) else term for term in terms))

    return b.map(rounded, x, *other, working=common)


for _op, _function in _ARITHMETIC.items():
    lowers(_op)(partial(_arithmetic, _function))
for _op, _function in _PREDICATES.items():
    lowers(_op)(partial(_predicate, _function))


@lowers(aten.where.self)
def where(b: Builder, condition: Node, if_true: Node, if_false: Node) -> Node:
    return b.map(lambda test, x, y: select(test.to(torch.bool), x, y), condition, if_true, if_false)


@lowers(aten.masked_fill)
def masked_fill(b: Builder, x: Node, mask: Node, value: Node | float) -> Node:
    dry_run(b, x, mask, value)
    return where(b, mask, value if isinstance(value, Node) else b.scalar(value, b.result.dtype), x)


@lowers(aten._to_copy)
def convert(b: Builder, x: Node, **_: object) -> Node:
    return b.cast(x, b.result.dtype)

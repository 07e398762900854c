"""Symbolic sizes as JSON: an int, or a list of a name and its operands. Nothing here parses or evaluates text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import sympy

from ..._torch import size_functions
from . import limits
from .errors import ModelFileError, entry, require, shown, typed, within

_MOST_EXPONENT = 16
# Rebuilt in sympy's canonical form, so that they are equal to the sums and products that passes make.
_CANONICAL = {"add": sympy.Add, "mul": sympy.Mul, "pow": sympy.Pow, "and": sympy.And, "or": sympy.Or, "not": sympy.Not}
_POWERS = ("pow", "int_pow", "float_pow")
_FROM_TORCH = {
    **{"floor_div": "FloorDiv", "exact_div": "CleanDiv", "int_div": "IntTrueDiv", "float_div": "FloatTrueDiv"},
    **{"mod": "PythonMod", "positive_mod": "Mod", "modular_index": "ModularIndexing", "min": "Min", "max": "Max"},
    **{"ceil": "CeilToInt", "floor": "FloorToInt", "trunc": "TruncToInt", "round": "RoundToInt"},
    **{"to_float": "ToFloat", "trunc_to_float": "TruncToFloat", "int_pow": "PowByNatural", "float_pow": "FloatPow"},
    **{"sqrt": "OpaqueUnaryFn_sqrt", "log2": "OpaqueUnaryFn_log2", "where": "Where"},
}
_AS_WRITTEN = {
    **{"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge},
    **{"abs": sympy.Abs, "real_floor": sympy.floor, "real_ceil": sympy.ceiling, "real_mod": sympy.Mod},
    **{"real_min": sympy.Min, "real_max": sympy.Max, "cases": sympy.Piecewise},
    **{ours: getattr(size_functions, theirs) for ours, theirs in _FROM_TORCH.items()},
}
_CASE = sympy.functions.elementary.piecewise.ExprCondPair
_NAMES = {kind: name for name, kind in {**_CANONICAL, **_AS_WRITTEN, "case": _CASE}.items()}


def symbol_name(index: int) -> str:
    """The names sort as their numbers do, which keeps the order of terms."""
    return f"s{index:04}"


def encode(size: sympy.Basic, symbols: Mapping[str, int]) -> object:
    if size.is_Integer:
        return int(size)  # type: ignore[call-overload]
    if size.is_Symbol:
        return ["symbol", symbols[str(size)]]
    if size.is_Rational:
        return ["ratio", size.p, size.q]  # type: ignore[attr-defined]
    if size.is_Float:
        return ["float", float(size)]  # type: ignore[arg-type]
    if size in (sympy.true, sympy.false):
        return ["bool", bool(size)]
    require(type(size) in _NAMES, f"a size is computed with {type(size).__name__}, which the format lacks")
    return [_NAMES[type(size)], *(encode(operand, symbols) for operand in size.args)]


def decode(value: object, symbols: list[sympy.Symbol]) -> sympy.Basic:
    within(_terms(value, 0), limits.SIZE_TERMS, "a size's number of terms")
    return _build(value, symbols)


def _terms(value: object, depth: int) -> int:
    """Bounds the work of building the expression, and the digits of its value."""
    within(depth, limits.NESTING, "a size's nesting")
    if type(value) is not list:
        return 1
    terms = sum(_terms(operand, depth + 1) for operand in value)
    if value[0] not in _POWERS:
        return terms
    _, _, exponent = value
    number = exponent if type(exponent) is int else exponent[1] if exponent[0] in ("float", "ratio") else math.inf
    require(abs(number) <= _MOST_EXPONENT, f"a size's exponent is not a number within {_MOST_EXPONENT} of zero")
    return terms * max(math.ceil(abs(number)), 1)


def _whole(value: Any) -> int:
    require(abs(typed(value, int, "a number in a size")) <= 1 << 64, "a number in a size is past 64 bits")
    return value


def _build(value: object, symbols: list[sympy.Symbol]) -> sympy.Basic:
    match value:
        case int():
            return sympy.Integer(_whole(value))
        case ["symbol", index]:
            return entry(symbols, index, "symbol")
        case ["ratio", above, below] if below:
            return sympy.Rational(_whole(above), _whole(below))
        case ["float", float(number)] if math.isfinite(number):
            return sympy.Float(number)
        case ["bool", bool(truth)]:
            return sympy.true if truth else sympy.false
        case ["case", result, condition]:
            return _CASE(_build(result, symbols), _build(condition, symbols))
        case [str(name), *operands] if name in _CANONICAL:
            return _CANONICAL[name](*(_build(operand, symbols) for operand in operands))
        case [str(name), *operands] if name in _AS_WRITTEN:
            return _AS_WRITTEN[name](*(_build(operand, symbols) for operand in operands), evaluate=False)
    raise ModelFileError(f"{shown(value)} is not a size")

"""Float32 functions in whole vectors, good to a few units in the last place, with IEEE's special values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch

from .control import loop, when
from .memory import Span, Variable, stack_array
from .values import Number, Value, call_named, fma, fold_lanes, intrinsic, larger, smaller, unify, where, whole

_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_ERF_IS_ONE = 4.0


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return unify(total, x)[0]


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """(n, p) such that exp(x) = 2**n * (1 + p)."""
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it in the low bits.
    shifted = fma(x, 1 / math.log(2), 1.5 * 2**23)
    n = shifted - 1.5 * 2**23
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return shifted.bits_as(torch.int32) - 0x4B400000, r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 7)])


def two_to(n: Value) -> Value:
    return ((n + 127) << 23).bits_as(torch.float32)


def exp(x: Value) -> Value:
    vanishes = x < -104.0  # computed as exp(0), since an underflow costs a microcode assist
    n, p = _split_exponential(smaller(89.0, where(vanishes, 0.0, x)))
    first = two_to(n >> 1)
    return where(vanishes, 0.0, fma(p, first, first) * two_to(n - (n >> 1)))


@functools.cache
def _powers_of_two() -> list[float]:
    """A fit of 2**r from -1/2 to 1/2, with no constant term to fit, so that whole powers are exact."""
    r = np.cos(np.linspace(0, np.pi, 200)) / 2
    return [1.0, *np.polynomial.polynomial.polyfit(r, (2**r - 1) / r, 4, w=abs(r) / 2**r).tolist()]


def _two_to_the(x: Value) -> Value:
    """For x up to 127. The result is zero from -126.5 down, and good to 2e-7 otherwise."""
    x = larger(-127.0, x)
    shifted = x + (1.5 * 2**23 + 127)  # leaves the biased exponent in the low bits
    rest = x - (shifted - (1.5 * 2**23 + 127))
    return _polynomial(rest, _powers_of_two()) * (shifted.bits_as(torch.int32) << 23).bits_as(torch.float32)


def share_of_peak(x: Value) -> Value:
    """A cheaper exp still, for softmax: its error is small beside one, not beside a tiny result."""
    return _two_to_the(x * math.log2(math.e))


@functools.cache
def _normal_tail_exponent() -> list[float]:
    """A fit of log2 of the normal distribution's tail, weighted by the tail. It keeps falling beyond the fit."""
    x = np.linspace(1e-3, 6, 600)
    tail = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in x])
    return [-1.0, *np.polynomial.polynomial.polyfit(x, (np.log2(tail) + 1) / x, 7, w=x * (tail + 1e-6)).tolist()]


def normal_cdf(x: Value) -> Value:
    tail = _two_to_the(_polynomial(abs(x), _normal_tail_exponent()))
    return where(x < 0.0, tail, 1.0 - tail)


def _bounded_expm1(x: Value) -> Value:
    n, p = _split_exponential(x)
    scale = two_to(n)
    return fma(p, scale, scale - 1.0)


def expm1(x: Value) -> Value:
    return intrinsic("copysign", where(x > 20.0, exp(x), _bounded_expm1(smaller(20.0, larger(-20.0, x)))), x)


def tanh(x: Value) -> Value:
    grown = _bounded_expm1(smaller(20.0, abs(x) * 2.0))
    is_high = grown > 2.0  # then by its distance from one, which `1 - tanh(x)` needs to the last bit
    part = where(is_high, 2.0, grown) / (grown + 2.0)
    return intrinsic("copysign", where(is_high, 1.0 - part, part), x)


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)), as torch has it: subnormal in the tail, and zero from where exp overflows."""
    n, p = _split_exponential(larger(-80.0, smaller(89.0, -x)))
    half = two_to(n - 1)  # 2**128 is no float
    return 1.0 / fma(fma(p, half, half), 2.0, 1.0)


@functools.cache
def _erf_exponent() -> list[float]:
    """A fit of log(erfc(x)) / x, which is nearly a line. Weighted by its effect on erf."""
    x = np.linspace(1e-3, _ERF_IS_ONE, 400)
    erfc = np.array([math.erfc(point) for point in x])
    return np.polynomial.polynomial.polyfit(x, np.log(erfc) / x, 8, w=x * erfc / (1 - erfc) + 1e-5).tolist()


def erf(x: Value) -> Value:
    size = smaller(_ERF_IS_ONE, abs(x))
    return intrinsic("copysign", _bounded_expm1(size * _polynomial(size, _erf_exponent())), x)


def _logarithm(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """`combine` takes n and log(m), where x = 2**n * m."""
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bits_as(torch.int32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).bits_as(torch.float32)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)])
    power = exponent.to(torch.float32)
    regular = combine(where(subnormal, power - 23.0, power), series)
    special = where(x.eq(0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), regular, special)


def log(x: Value) -> Value:
    return _logarithm(x, lambda power, rest: fma(power, math.log(2), rest))


def log2(x: Value) -> Value:
    """Exact at powers of two, since models take its floor."""
    return _logarithm(x, lambda power, rest: fma(rest, 1 / math.log(2), power))


def log10(x: Value) -> Value:
    """Exact at powers of ten, which takes a wider sum."""

    def combine(power: Value, rest: Value) -> Value:
        return fma(power.to(torch.float64), math.log10(2), rest.to(torch.float64) * math.log10(math.e)).to(x.dtype)

    return _logarithm(x, combine)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    # The last factor undoes the rounding of 1 + x.
    return where(rounded.eq(1.0) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1.0)))


def libm(name: str, *operands: Value) -> Value:
    """The C library's float function, one lane at a time."""
    values = unify(*operands)
    width = Span(0, values[0].lanes)
    arrays = [stack_array(torch.float32, width.lanes) for _ in values]
    for array, value in zip(arrays, values):
        array[width] = value
    with loop(0, width.lanes) as lane:
        arrays[0][lane] = Value(call_named(name, "float", *(str(array[lane]) for array in arrays)), torch.float32)
    return arrays[0][width]


def _sine(x: Value, half_turns: float, exact: str) -> Value:
    """sin(x + half_turns * pi)."""
    wide = x.to(torch.float64)
    turns = intrinsic("rint", fma(wide, 1 / math.pi, half_turns))
    r = fma(turns - half_turns, -math.pi, wide).to(torch.float32)
    series = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    result = Variable(where((whole(turns) & 1).eq(0), series, -series))
    with when(fold_lanes(operator.or_, abs(x) > 1e6)):
        result.value = where(abs(x) > 1e6, libm(exact, x), result.value)
    return result.value


def sin(x: Value) -> Value:
    return _sine(x, 0.0, "sinf")


def cos(x: Value) -> Value:
    return _sine(x, 0.5, "cosf")


def maximum(a: Value, b: Value) -> Value:
    """Keeps NaN from either side, as torch does."""
    return where(a.ne(a), a, larger(a, b)) if a.dtype.is_floating_point else larger(a, b)


def minimum(a: Value, b: Value) -> Value:
    """Keeps NaN from either side, as torch does."""
    return where(a.ne(a), a, smaller(a, b)) if a.dtype.is_floating_point else smaller(a, b)

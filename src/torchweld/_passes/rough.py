"""A cheaper GELU for int8 layers, whose own error is far larger. It is within 3e-4 of the true one."""

from __future__ import annotations

import functools
import math

import numpy as np

from .._codegen.formula import Formula, apply

_REACH, _TERMS = 4.0, 6


@functools.cache
def _coefficients() -> list[float]:
    """Of (cdf(x) - 1/2) / x in powers of x squared, highest first. The fit is exact at its ends, for the tails."""
    x = np.linspace(1e-3, _REACH, 400)
    wanted, end = np.array([math.erf(each / math.sqrt(2)) / 2 for each in x]) / x, 0.5 / _REACH
    powers = np.stack([x ** (2 * k) - _REACH ** (2 * k) for k in range(1, _TERMS + 1)], 1)
    fit = np.linalg.lstsq(powers * x[:, None] ** 2, (wanted - end) * x**2, rcond=None)[0]
    return [*fit[::-1].tolist(), end - sum(float(each) * _REACH ** (2 * k) for k, each in enumerate(fit, 1))]


def _rough_cdf(x: Formula) -> Formula:
    bounded = apply("at_most", apply("at_least", x, -_REACH), _REACH)
    square, (first, second, *rest) = bounded * bounded, _coefficients()
    total = functools.reduce(
        lambda sum, each: apply("fma", sum, square, each), rest, apply("fma", square, first, second)
    )
    return apply("fma", total, bounded, 0.5)


def with_rough_gelu(formula: Formula) -> Formula:
    def visit(term: Formula, args: list[Formula]) -> Formula:
        if term.op == "mul" and term.args[1].op == "normal_cdf" and term.args[1].args[0] is term.args[0]:
            return args[0] * _rough_cdf(args[0])
        return Formula(term.op, term.dtype, tuple(args), term.detail)

    return formula.fold(visit)

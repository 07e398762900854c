"""The arithmetic of Winograd's convolution along one axis: outputs = A (G taps * B inputs), point by point."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from .._codegen.values import Value, fma

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

# By the number of points, of which one is infinity. Each comes with its negative, and zero fills an odd place.
# Sizes near one keep rounding errors small.
_POINTS = {1: (), 3: (1,), 4: (1,), 5: (0.375, 1.25), 6: (0.75, 1.5), 7: (1, 2, 0.5), 8: (1, 2, 0.5)}
MOST_POINTS = max(_POINTS)


class Scheme(NamedTuple):
    """Gives this many outputs of a filter of this many taps."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


class Matrices(NamedTuple):
    inputs: Matrix  # B
    taps: Matrix  # G
    outputs: Matrix  # A


def _polynomial(roots: Sequence[Fraction], length: int) -> list[Fraction]:
    """Its coefficients, from the constant up."""
    coefficients, zero = [Fraction(1)], Fraction(0)
    for root in roots:
        coefficients = [lower - root * same for lower, same in zip([zero, *coefficients], [*coefficients, zero])]
    return coefficients + [zero] * (length - len(coefficients))


def _floats(rows: Sequence[Sequence[Fraction | int]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)


def transpose(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix))


@functools.cache
def matrices(scheme: Scheme) -> Matrices:
    count = scheme.points
    points = [sign * Fraction(size) for size in _POINTS[count] for sign in (1, -1)] + [Fraction(0)] * (1 - count % 2)
    others = [[other for other in points if other != point] for point in points]

    def powers(length: int, divisors: Sequence[Fraction | int]) -> Matrix:
        finite = [[point**power / divisor for power in range(length)] for point, divisor in zip(points, divisors)]
        return _floats([*finite, [0] * (length - 1) + [1]])

    return Matrices(
        _floats([_polynomial(roots, count) for roots in (*others, points)]),
        powers(scheme.taps, [math.prod(point - other for other in rest) for point, rest in zip(points, others)]),
        transpose(powers(scheme.outputs, [1] * count)),
    )


def _combination(terms: Sequence[tuple[float, Value]]) -> Value:
    (factor, total), *rest = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = fma(value, factor, total)
    return total


def _mirror(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two rows differ only in some signs, as those of a point and its negative do."""
    return all(abs(a) == abs(b) for a, b in zip(first, second)) and any(a == b != 0 for a, b in zip(first, second))


def multiply(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Mirrored rows share their two halves, and mirrored columns their sum and difference."""
    rows, values, columns = [list(row) for row in matrix], list(values), transpose(matrix)
    for at in range(0, len(values) - 1, 2) if len(values) > len(rows) else ():
        if _mirror(columns[at], columns[at + 1]):
            values[at : at + 2] = values[at] + values[at + 1], values[at] - values[at + 1]
            for row in rows:
                row[at : at + 2] = (row[at], 0) if row[at] == row[at + 1] else (0, row[at])
    results = []
    for first, *rest in (rows[at : at + 2] for at in range(0, len(rows), 2)):
        if rest and first != rest[0] and _mirror(first, rest[0]):
            even, odd = (
                _combination([(a, value) for a, b, value in zip(first, rest[0], values) if a == sign * b])
                for sign in (1, -1)
            )
            results += [even + odd, even - odd]
        else:
            results += [_combination(list(zip(row, values))) for row in (first, *rest)]
    return results


def transform(down: Matrix, across: Matrix, patch: Sequence[Sequence[Value]]) -> list[Value]:
    """Both axes of a patch. The result is flat, row after row."""
    columns = zip(*(multiply(across, row) for row in patch))
    return [value for row in zip(*(multiply(down, column) for column in columns)) for value in row]

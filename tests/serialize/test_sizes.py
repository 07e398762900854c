"""Sizes come back from JSON as the same expressions."""

import json

import pytest
import sympy
from torch.utils._sympy import functions as f

from torchweld._serialize.format import sizes

A, B = SYMBOLS = [sympy.Symbol(sizes.symbol_name(index), integer=True, positive=True) for index in range(2)]


@pytest.mark.parametrize(
    "size",
    [
        12 * A**2 * B - 1,
        f.FloorDiv(A - 1, 2) + 1,
        f.PythonMod(-A, B) * f.Mod(A, 3),
        f.Max(1, f.Min(512, A) - B),
        f.TruncToInt(f.ToFloat(A) * 0.7),
        f.CeilToInt(f.IntTrueDiv(A, B)),
        f.FloatTrueDiv(1.0, f.OpaqueUnaryFn_sqrt(f.ToFloat(A))),
        f.FloatPow(f.ToFloat(A), sympy.Float(-0.5)),
        sympy.Eq(A, f.Min(512, A)) | (sympy.Ne(B, 1) & (A > 3)),
        sympy.Ge(A, 1, evaluate=False),
        sympy.Piecewise((1, A > B), (0, True)),
        sympy.Abs(A - B),
    ],
    ids=str,
)
def test_round_trip(size):
    text = json.dumps(sizes.encode(size, {str(A): 0, str(B): 1}))
    again = sizes.decode(json.loads(text), SYMBOLS)
    assert again == size

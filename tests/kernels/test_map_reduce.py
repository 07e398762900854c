import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import check, constant, run
from tests.support.tensors import around, broadcasting_to, tensors, values, with_specials
from torchweld._backends.constants import RunInEager
from torchweld._codegen.formula import DTYPES, REDUCTIONS, Formula, apply, operand, select
from torchweld._ir import compute
from torchweld._ir.graph import Spec

X, Y = operand(0, torch.float32), operand(1, torch.float32)
_GROWN, _CENTRED = apply("exp", X - apply("amax", X)), X - apply("mean", X)
SOFTMAX = _GROWN / apply("sum", _GROWN)
NORM = _CENTRED / apply("sqrt", apply("mean", _CENTRED * _CENTRED) + 0.1) * Y


@st.composite
def shapes(draw, most_axes=6):
    """Short axes, and one around a vector's length."""
    sizes = draw(st.lists(st.integers(1, 3), max_size=most_axes - 1))
    sizes.insert(draw(st.integers(0, len(sizes))), draw(around(1, 8, 16, 32)))
    return tuple(sizes)


def _axes_of(shape):
    return st.sets(st.integers(0, len(shape) - 1), min_size=1).map(lambda axes: tuple(sorted(axes)))


@given(data=st.data(), shape=shapes(most_axes=8))
def test_elementwise_in_any_layout(isa, data, shape):
    operands = [data.draw(tensors(*shape)), data.draw(broadcasting_to(*shape))]
    check(compute.map_reduce, X * 2 - Y, operands, shape, (), False, isa=isa, tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype_is_read_whole_broadcast_and_strided(isa, dtype):
    a, b, c = (operand(position, dtype) for position in range(3))
    whole, spread, strided = values(3, 37, dtype=dtype), values(3, 1, dtype=dtype), values(37, 3, dtype=dtype).T
    formula = select(a.to(torch.float32) < b.to(torch.float32), a, c)
    check(compute.map_reduce, formula, [whole, spread, strided], (3, 37), (), False, isa=isa, tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts_to_each_dtype(isa, dtype):
    sources = [(values(37, dtype=each) * (30 if each.is_floating_point else 1)).to(each) for each in DTYPES]
    sources = [source.abs() if dtype == torch.uint8 and source.is_floating_point() else source for source in sources]
    formula, which = operand(0, DTYPES[0]).to(dtype), operand(len(DTYPES), torch.int64)
    for position, each in enumerate(DTYPES):
        formula = select(which.eq(position), operand(position, each).to(dtype), formula)
    operands = [*sources, torch.arange(len(DTYPES))[:, None]]
    check(compute.map_reduce, formula, operands, (len(DTYPES), 37), (), False, isa=isa, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_to_half_is_exact(isa, dtype):
    edges = torch.tensor([65519.0, 65520.0, 3.4e38, 1e-8, 6e-8, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11])
    x = torch.cat([with_specials(values(1000)), edges, torch.tensor([-1], dtype=torch.int32).view(torch.float32)])
    check(compute.map_reduce, X.to(dtype), [x], x.shape, (), False, isa=isa, tolerance=0)


@given(data=st.data(), shape=shapes())
def test_sums_over_any_axes(isa, data, shape):
    operands = [data.draw(tensors(*shape, dtype=torch.int64))]
    check(
        compute.map_reduce,
        apply("sum", operand(0, torch.int64)),
        operands,
        shape,
        data.draw(_axes_of(shape)),
        True,
        isa=isa,
    )


@given(data=st.data(), shape=shapes())
def test_softmax_over_any_axes(isa, data, shape):
    check(compute.map_reduce, SOFTMAX, [data.draw(tensors(*shape))], shape, data.draw(_axes_of(shape)), False, isa=isa)


@given(data=st.data(), shape=shapes(most_axes=4))
def test_norm_over_any_axes(isa, data, shape):
    operands = [data.draw(tensors(*shape)), constant(data.draw(broadcasting_to(*shape)))]
    check(compute.map_reduce, NORM, operands, shape, data.draw(_axes_of(shape)), False, isa=isa)


@pytest.mark.parametrize("kind", REDUCTIONS)
@pytest.mark.parametrize("axis", [0, 1])
def test_each_reduction_keeps_nan_and_infinity(isa, kind, axis):
    check(compute.map_reduce, apply(kind, X), [with_specials(values(19, 21))], (19, 21), (axis,), True, isa=isa)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("amax", torch.int8), ("amin", torch.uint8), ("amax", torch.bool), ("sum", torch.bool), ("prod", torch.int32)],
)
def test_reductions_of_integers_and_booleans(isa, kind, dtype):
    x = values(40, 3, dtype=dtype)
    check(compute.map_reduce, apply(kind, operand(0, dtype)), [x], x.shape, (1,), True, isa=isa)


def test_axes_too_scattered_for_one_launch(isa):
    x = values(2, 3, 2, 3, 2, 3, 2, 3)
    check(compute.map_reduce, apply("sum", X), [x], x.shape, (0, 2, 4, 6), True, isa=isa)
    check(compute.map_reduce, SOFTMAX, [x], x.shape, (1, 3, 5, 7), False, isa=isa)


@pytest.mark.parametrize("shape", [(3, 70001), (7001, 35), (5, 7, 3001)])
def test_work_is_cut_into_tasks(isa, shape):
    for axis in range(len(shape)):
        check(compute.map_reduce, SOFTMAX, [values(*shape)], shape, (axis,), False, isa=isa, threads=(1, 2, 11))


def test_a_long_sum_does_not_drift(isa):
    x = torch.full((1 << 22,), 0.1)
    check(
        compute.map_reduce,
        apply("mean", X),
        [x],
        x.shape,
        (0,),
        True,
        isa=isa,
        expected=x[:1],
        tolerance=0,
        threads=(1,),
    )


def _take(wraps, dtype=torch.float32):
    return Formula("take", dtype, (operand(1, torch.int64),), (0, wraps))


@given(data=st.data(), count=around(1, 16), width=around(1, 16), each_lane=st.booleans())
def test_take(isa, data, count, width, each_lane):
    indices = data.draw(tensors(count, width if each_lane else 1, dtype=torch.int64)) % 14 - 7
    check(compute.map_reduce, _take(True), [data.draw(tensors(7, width)), indices], (count, width), (), False, isa=isa)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64])
def test_take_from_other_dtypes(isa, dtype):
    operands = [values(7, dtype=dtype), torch.arange(21) % 7]
    check(compute.map_reduce, _take(False, dtype), operands, (21,), (), False, isa=isa)


@pytest.mark.parametrize(("wraps", "bad"), [(False, -1), (False, 7), (True, -8), (True, 1 << 32), (True, -(1 << 63))])
@pytest.mark.parametrize("width", [1, 17])
def test_an_index_out_of_range_is_refused(isa, wraps, bad, width):
    indices = torch.zeros(19, 1, dtype=torch.int64)
    indices[-1] = bad
    args = (_take(wraps), [values(7, width), indices], (19, width), (), False)
    with pytest.raises(RunInEager, match="out of range"):
        run(compute.map_reduce, *args, spec=Spec((19, width), torch.float32), isa=isa)


def test_lanes_past_the_end_raise_no_fault(isa):
    shifted = Formula("take", torch.float32, (operand(1, torch.int64) - 1,), (0, False))
    check(compute.map_reduce, shifted, [values(7), torch.arange(1, 6)], (5,), (), False, isa=isa)


def test_a_float_out_of_range_is_no_valid_index(isa):
    no_integer = math.inf if isa.is_arm else math.nan  # on Arm, eager too turns NaN into 0
    formula = Formula("take", torch.float32, (Y.to(torch.int64),), (0, True))
    args = (formula, [values(7), torch.tensor([0, no_integer, 1])], (3,), (), False)
    with pytest.raises(RunInEager):
        run(compute.map_reduce, *args, spec=Spec((3,), torch.float32), isa=isa)

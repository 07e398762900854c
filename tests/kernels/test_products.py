import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harness import check, constant
from tests.support.tensors import around, broadcasting_to, tensors, values, with_specials
from torchweld._codegen.formula import apply, operand, select
from torchweld._ir import compute
from torchweld._ir.compute import SUM
from torchweld._kernels import contraction
from torchweld._kernels.shallow import is_shallow

ROWS, COLUMNS, DEPTHS = around(1, 6, 10, 20, 61), around(1, 8, 16, 32, 48, 64, 128), around(1, 4, 16, 65)
RESIDUAL = apply("at_least", SUM + operand(1, torch.float32), 0)


@given(data=st.data(), rows=ROWS, columns=COLUMNS, depth=DEPTHS, leading=st.lists(st.integers(1, 3), max_size=3))
def test_linear(isa, data, rows, columns, depth, leading):
    x, weight = data.draw(tensors(*leading, rows, depth)), data.draw(tensors(columns, depth))
    check(compute.linear, x, constant(weight), constant(values(columns)), SUM, [], isa=isa)


@given(data=st.data(), rows=ROWS, columns=COLUMNS, depth=DEPTHS)
def test_linear_with_run_time_weights(isa, data, rows, columns, depth):
    check(compute.linear, data.draw(tensors(rows, depth)), data.draw(tensors(columns, depth)), None, SUM, [], isa=isa)


@given(data=st.data(), batch=st.integers(1, 4), rows=ROWS, columns=COLUMNS, depth=DEPTHS)
def test_matmul(isa, data, batch, rows, columns, depth):
    a, b = data.draw(tensors(batch, rows, depth)), data.draw(tensors(batch, depth, columns))
    check(compute.matmul, a, b, None, SUM, [], isa=isa)


@given(data=st.data(), rows=ROWS, columns=st.sampled_from([1, 63, 64, 127]), is_weight=st.booleans())
def test_epilogue_operands_in_any_layout(isa, data, rows, columns, is_weight):
    other = data.draw(broadcasting_to(2, rows, columns))
    weight, other = constant(values(columns, 5)), constant(other) if is_weight else other
    check(compute.linear, values(2, rows, 5), weight, None, RESIDUAL, [other], isa=isa)


@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 70, 9001), (67, 130, 4099), (2100, 65, 33), (5, 4200, 40)])
def test_sizes_that_are_cut_into_blocks_and_tasks(isa, rows, columns, depth):
    weight, other = constant(values(columns, depth)), values(rows, columns)
    check(compute.linear, values(rows, depth), weight, None, RESIDUAL, [other], isa=isa, threads=(1, 2, 5, 16))


@given(data=st.data(), matrices=st.integers(1, 3), repeats=st.integers(1, 3), rows=ROWS, columns=COLUMNS, depth=DEPTHS)
def test_matmul_repeats_constant_matrices(isa, data, matrices, repeats, rows, columns, depth):
    a, b = data.draw(tensors(matrices * repeats, rows, depth)), data.draw(tensors(matrices, depth, columns))
    other = data.draw(broadcasting_to(matrices * repeats, rows, columns))
    check(compute.matmul, a, constant(b), None, RESIDUAL, [other], isa=isa)


@pytest.mark.parametrize(("rows", "depth", "mark"), [(131, 64, constant), (200, 9, torch.clone)])
def test_short_sums_over_many_rows_stay_in_registers(isa, rows, depth, mark, monkeypatch):
    chosen = []
    monkeypatch.setattr(contraction, "is_shallow", lambda *args: chosen.append(is_shallow(*args)) or chosen[-1])
    a, b, other = with_specials(values(3, rows, depth)), mark(values(3, depth, 70)), values(3, rows, 70)
    check(compute.matmul, a, b, None, SUM + operand(1, torch.float32), [other], isa=isa)
    assert chosen == [True] * 2


@pytest.mark.parametrize("rows", [1, 2, 5, 13])
def test_an_activation_takes_several_rows_at_once(isa, rows):
    x, weight = with_specials(values(rows, 20)), constant(values(70, 20))
    gated = apply("sigmoid", SUM) * apply("tanh", operand(1, torch.float32)) * apply("exp", operand(2, torch.float32))
    check(compute.linear, x, weight, None, gated, [values(rows, 70), values(rows, 1)], isa=isa)


def test_a_vector_is_one_row(isa):
    check(compute.linear, values(9), constant(values(64, 9)), None, SUM, [], isa=isa)


def test_matmul_of_broadcast_sides(isa):
    a, b = values(1, 7, 1).expand(3, 7, 9), values(1, 9, 1).expand(3, 9, 64)
    check(compute.matmul, a, b, None, SUM, [], isa=isa)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_inputs_and_a_mask_in_the_epilogue(isa, dtype):
    masked = select(operand(1, torch.bool), SUM, 0).to(dtype)
    x, weight, mask = values(7, 19, dtype=dtype), values(61, 19, dtype=dtype), values(7, 61, dtype=torch.bool)
    check(compute.linear, x, constant(weight), None, masked, [mask], isa=isa)
    check(compute.linear, x, weight, None, masked, [mask], isa=isa)


def test_nan_and_infinity_stay_in_their_rows_and_columns(isa):
    x, weight = with_specials(values(13, 9)), with_specials(values(61, 9))
    result = check(compute.linear, x, constant(weight), None, RESIDUAL, [values(13, 61)], isa=isa).result
    assert result.isnan().any() and result.isinf().any() and result.isfinite().any()

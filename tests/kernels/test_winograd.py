import pytest
import torch

from tests.support.harness import check, constant
from tests.support.tensors import values
from torchweld._backends.native import convolutions
from torchweld._codegen.dots import BF16
from torchweld._codegen.formula import apply, operand
from torchweld._codegen.isa import ISAS
from torchweld._ir import compute
from torchweld._ir.compute import SUM, ConvGeometry
from torchweld._kernels.toom_cook import Scheme, matrices
from torchweld._kernels.winograd import Method, Winograd

RESIDUAL = apply("at_least", SUM + operand(1, torch.float32), 0)
ALONE = Scheme(1, 1)
METHODS = {
    (3, 3): [Method(Scheme(outputs, 3), Scheme(outputs, 3)) for outputs in (2, 3, 4)],
    (5, 2): [Method(Scheme(2, 5), Scheme(2, 2))],
    (3, 1): [Method(Scheme(4, 3), ALONE)],
    (2,): [Method(ALONE, Scheme(6, 2))],
    (3,): [Method(ALONE, Scheme(6, 3))],
    (11,): [Method(ALONE, Scheme(4, 4), 3), Method(ALONE, Scheme(3, 3), 4)],
}


def _geometry(taps, dilation=1, groups=1, transposed=False):
    ones = (1,) * len(taps)
    return ConvGeometry(ones, (dilation,) * len(taps), tuple(k // 2 for k in taps), ones, groups, transposed)


@pytest.mark.parametrize("scheme", [Scheme(m, r) for m in (2, 3, 4, 6) for r in (2, 3, 4, 5) if m + r <= 9], ids=str)
def test_the_matrices_give_a_convolution(scheme):
    inputs, taps, outputs = (torch.tensor(matrix, dtype=torch.float64) for matrix in matrices(scheme))
    x, weight = values(scheme.points).double(), values(scheme.taps).double()
    torch.testing.assert_close(outputs @ (taps @ weight * (inputs @ x)), x.unfold(0, scheme.taps, 1) @ weight)


@pytest.mark.parametrize(("taps", "method"), [(taps, each) for taps in METHODS for each in METHODS[taps]], ids=str)
def test_each_method(isa, kernels, monkeypatch, taps, method):
    monkeypatch.setattr(convolutions, "choose_method", lambda *_: method)
    for dilation, groups, transposed, mark in (
        (1, 1, False, constant),
        (3, 2, True, constant),
        (2, 2, True, torch.clone),
    ):
        geometry = _geometry(taps, dilation, groups, transposed)
        x = values(2, 19 * groups, *((13, 10) if len(taps) == 2 else (101,)))
        layer = x, mark(values(21 * groups, 19, *taps)), mark(values(21 * groups))
        residual = values(*compute.conv(*layer, SUM, [], geometry).shape)
        check(compute.conv, *layer, RESIDUAL, [residual], geometry, isa=isa, tolerance=5e-5)
    assert kernels.count(Winograd) == 6


@pytest.mark.parametrize(
    ("taps", "size", "channels", "chosen"),
    [((3, 3), 28, 64, True), ((7,), 500, 64, True), ((3, 3), 2, 256, False), ((1, 1), 28, 64, False)],
)
def test_it_is_chosen_where_it_saves_work_and_errs_little(isa, kernels, taps, size, channels, chosen):
    layer = values(1, channels, *[size] * len(taps)).relu(), constant(values(channels, channels, *taps)), None
    result = check(compute.conv, *layer, SUM, [], _geometry(taps), isa=isa).result
    exact = compute.conv(*layer, SUM, [], _geometry(taps))
    assert (Winograd in kernels) == chosen
    assert (result - exact).norm() < 5e-6 * exact.norm()


@pytest.mark.parametrize(("dilation", "groups", "transposed"), [(1, 1, False), (3, 2, True)])
def test_points_in_bf16(kernels, monkeypatch, dilation, groups, transposed):
    monkeypatch.setattr(convolutions, "choose_method", lambda *_: Method(Scheme(2, 3), Scheme(2, 3), dot=BF16))
    # Small multiples of four have points that bf16 holds exactly.
    x, weight = (4 * values(*shape).round().bfloat16() for shape in ((2, 22 * groups, 13, 10), (21 * groups, 22, 3, 3)))
    geometry = _geometry((3, 3), dilation, groups, transposed)
    outcome = check(compute.conv, x, constant(weight), None, SUM, [], geometry, isa=ISAS["avx512_bf16"], tolerance=0)
    assert Winograd in kernels
    assert outcome.plan.placements[0].precision == "bf16"


@pytest.mark.parametrize(("channels", "size", "shown"), [(256, 14, "bf16"), (64, 56, "bf16 widened")])
def test_a_bf16_layer_takes_the_cheaper_arithmetic(kernels, channels, size, shown):
    x, weight = values(1, channels, size, size).relu().bfloat16(), values(channels, channels, 3, 3).bfloat16()
    args = x, constant(weight), None, SUM, [], _geometry((3, 3))
    outcome = check(compute.conv, *args, isa=ISAS["avx512_bf16"], tolerance=3e-2)
    assert Winograd in kernels
    assert outcome.plan.placements[0].precision == shown
    assert (outcome.result - compute.conv(*args)).norm() < 5e-3 * outcome.result.norm()


@pytest.mark.parametrize(("taps", "dilation", "transposed"), [(3, 1, False), (11, 3, False), (9, 2, True)])
def test_a_long_bf16_layer_keeps_the_dot_and_errs_like_a_rounding(kernels, taps, dilation, transposed):
    x, weight = values(2, 256, 301).bfloat16(), values(128, 256, taps).bfloat16()
    args = x, constant(weight), None, SUM, [], _geometry((taps,), dilation, transposed=transposed)
    outcome = check(compute.conv, *args, isa=ISAS["avx512_bf16"], tolerance=3e-2)
    assert Winograd in kernels
    assert outcome.plan.placements[0].precision == "bf16"
    assert (outcome.result - compute.conv(*args)).norm() < 4.5e-3 * outcome.result.norm()

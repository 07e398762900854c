import pytest
import torch
from torch import nn

import torchweld
from torchweld._profile import roofline


@pytest.fixture
def known_peaks(monkeypatch):
    monkeypatch.setattr(roofline, "operations_a_second", lambda machine, dot: 100e9 * dot.group)
    monkeypatch.setattr(roofline, "bytes_a_second", lambda machine, footprint: 10e9)


def _only_step(layer, x, calls=3, **options):
    fast = torchweld.optimize(layer.eval(), **options)
    with torch.no_grad():
        for _ in range(calls):
            fast(x)
    (step,) = [step for step in torchweld.explain(fast).steps if step.operators not in (("copy",), ("to int8",))]
    return step, step.rate * step.seconds * 1e9 / calls


@pytest.mark.parametrize(
    ("layer", "shape", "unit", "peak", "amount"),
    [
        (nn.Linear(256, 128, False), (200, 256), "GOP/s", 100, 2 * 200 * 256 * 128),
        (nn.Linear(256, 128, False), (1, 256), "GB/s", 10, 4 * (256 * 128 + 256 + 128)),
        (nn.Conv2d(32, 48, 3, 2, bias=False), (2, 32, 21, 21), "GOP/s", 100, 2 * 2 * 100 * 48 * 32 * 9),
        (nn.ConvTranspose1d(64, 32, 8, 2, bias=False), (1, 64, 90), "GOP/s", 100, 2 * 90 * 64 * 32 * 8),
        (nn.Embedding(5000, 16), None, "GB/s", 10, 7 * (8 + 4 * 16)),
    ],
)
def test_a_step_is_held_against_the_peak_that_binds(known_peaks, layer, shape, unit, peak, amount):
    step, counted = _only_step(layer, torch.randn(shape) if shape else torch.arange(7))
    assert (step.unit, step.peak, counted) == (unit, pytest.approx(peak), pytest.approx(amount))


def test_int8_has_its_own_peak(known_peaks):
    step, _ = _only_step(nn.Linear(512, 512), torch.randn(400, 512), dtype=torch.int8, engine="native")
    assert step.peak == pytest.approx(400)


def test_the_table_shows_measured_peaks():
    fast = torchweld.optimize(nn.Sequential(nn.Linear(512, 512), nn.Softmax(1)).eval())
    fast(torch.randn(2000, 512))
    report = torchweld.explain(fast)
    assert all(step.rate > 0 and f"/ {step.peak:.0f} {step.unit}" in report.table() for step in report.steps)
    assert report.steps[-1].unit == "GB/s"

"""Compiling slows the garbage collector, and leaves its settings as the program had them."""

import gc

import pytest
import torch
from torch import nn

import torchweld
from torchweld._runtime.garbage import collecting_rarely


@pytest.fixture(autouse=True)
def usual():
    thresholds = gc.get_threshold()
    yield thresholds
    gc.set_threshold(*thresholds)


def test_the_threshold_comes_back_after_the_last_use_and_an_error(usual):
    with pytest.raises(KeyError), collecting_rarely():
        with collecting_rarely():
            pass
        assert gc.get_threshold()[0] > 10 * usual[0]
        raise KeyError
    assert gc.get_threshold() == usual


@pytest.mark.parametrize("own", [0, 5_000_000])
def test_a_program_that_collects_even_less_is_left_alone(own):
    gc.set_threshold(own)
    with collecting_rarely():
        assert gc.get_threshold()[0] == own
    assert gc.get_threshold()[0] == own


def test_a_threshold_that_is_set_meanwhile_stays():
    with collecting_rarely():
        gc.set_threshold(1234)
    assert gc.get_threshold()[0] == 1234


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.int8, torch.int4], ids=str)
def test_no_folded_or_rounded_weight_waits_for_a_collection(dtype):
    """Collections are rare while weights are packed, so a cycle would hold a copy of the whole model."""
    layers = nn.Conv1d(512, 384, 1), nn.BatchNorm1d(384), nn.Flatten(), nn.Linear(384, 640), nn.Linear(640, 512)
    fast = torchweld.optimize(nn.Sequential(*layers).eval(), dtype=dtype)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        with torch.no_grad():
            fast(torch.randn(2, 512, 1))
        gc.collect()
        held = [each.shape for each in gc.garbage if type(each) is torch.Tensor and each.nbytes > 100_000]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not held and torchweld.explain(fast).native_share == 1

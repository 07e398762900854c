"""Compiling slows the garbage collector, and leaves its settings as the program had them."""

import gc

import pytest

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

import pytest
import torch

from torchweld._quant.error import relative_error
from torchweld._quant.observers import Histogram, MinMax, MovingAverage


def observed(kind, *batches):
    observer = kind()
    for batch in batches:
        observer.observe(torch.as_tensor(batch))
    return [bound.tolist() for bound in observer.range()], observer.mean().tolist()


BATCHES = [[0.0, -4.0], [2.0, 0.0]], [[6.0, -2.0], [4.0, 2.0]]


def test_min_max_keeps_each_channels_extremes():
    assert observed(MinMax, *BATCHES) == ([[0, -4], [6, 2]], [3, -1])


def test_moving_average_averages_the_batches_extremes():
    assert observed(MovingAverage, *BATCHES)[0] == [[2, -3], [4, 1]]


def test_histogram_clips_a_lone_outlier_but_not_an_even_spread():
    even = torch.linspace(0, 1, 4_000_000).view(-1, 1)
    assert observed(Histogram, even)[0][1] == pytest.approx([1], abs=0.05)
    assert observed(Histogram, even, [[20.0]])[0][1][0] < 5


def test_the_error_is_that_of_the_worst_output_and_counts_a_new_nan():
    reference = torch.tensor([3.0, 4.0]), torch.tensor([100.0]), torch.tensor([1])
    assert relative_error([(reference, (torch.tensor([3.0, 5.0]), torch.tensor([101.0]), torch.tensor([9])))]) == 0.2
    assert relative_error([(reference[0], torch.tensor([3.0, torch.nan]))]) == torch.inf

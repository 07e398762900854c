from math import inf, nan

import pytest
import torch

from torchweld.cli._measure import relative_error, snapshot


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([0.0], [0.0], 0.0),
        ([-inf, nan, 2.2], [-inf, nan, 2.0], 0.1),
        ([nan, 1.0], [1.0, 1.0], inf),
        ([0.0, 1.0], [nan, 1.0], inf),
        ([1.0], [1.0, 1.0], inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error([torch.tensor(actual)], [torch.tensor(expected)]) == pytest.approx(error)


def test_a_small_wrong_output_is_not_hidden_by_a_large_right_one():
    large = torch.full((100,), 1e6)
    actual = snapshot({"large": large, "rest": (None, [torch.tensor(2)])})
    assert relative_error(actual, [large, torch.tensor(1)]) == 1.0


def test_no_tensors_is_not_reported_as_no_error():
    assert relative_error(snapshot("text"), snapshot("other")) is None

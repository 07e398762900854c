import math

import numpy as np
import pytest

from benchmarks import metrics
from benchmarks.race import Result, geometric_means


def test_speed_is_the_median_of_ratios_not_the_ratio_of_medians():
    assert metrics.speed_over([2, 20, 6], [1, 10, 12]) == 2


def test_error_is_that_of_the_worst_output():
    right, expected = np.full(9, 1e6), np.array([3.0, 4.0])
    assert metrics.relative_error([right, np.array([3.0, 4.5])], [right, expected]) == pytest.approx(0.1)
    assert math.isnan(metrics.relative_error([right, np.array([3.0, np.nan])], [right, expected]))
    assert metrics.relative_error([right], [right, expected]) == math.inf


def test_nan_logits_never_agree():
    expected = np.array([[1.0, 0.0]] * 4)
    assert metrics.top1_agreement(np.array([[2, 1], [5, 0], [0, 1], [np.nan, 0]]), expected) == 0.5


def test_cosine_ignores_padding():
    actual, expected = np.array([[[1.0, 1.0], [9.0, -9.0]]]), np.array([[[1.0, 0.0], [0.0, 5.0]]])
    assert metrics.embedding_cosine(actual, expected, np.array([[1, 0]])) == pytest.approx(math.sqrt(0.5))


def test_a_runner_that_failed_a_model_has_no_mean():
    results = [
        Result("a", "whole", speed=2.0),
        Result("b", "whole", speed=8.0),
        Result("a", "partial", speed=9.0),
        Result("b", "partial", failure="crashed"),
    ]
    assert geometric_means(results) == {"whole": pytest.approx(4.0), "partial": None}

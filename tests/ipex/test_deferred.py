"""Without gradients a convolution waits, and what follows joins its epilogue."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from tests.ipex.helpers import DEVICE, assert_agrees, through_convolution
from torchweld.ipex._device import deferred, memory

NAMES = {"_native_batch_norm_legit_no_training": "batch_norm", "add": "sum"}


@pytest.fixture(autouse=True)
def without_gradients():
    memory.materialize_all()
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """For each convolution that has run, the steps in its epilogue."""
    seen, run = [], deferred.run_lowered

    def spy(chain, tensors, weight):
        placements = weight.executable(chain, torch.float32).plan_for(tensors).placements
        (layer,) = [each for each in placements if each.operators[0] == "convolution"]
        assert len(layer.operators) == len(chain)
        seen.append([NAMES.get(name, name) for name in layer.operators[1:]])
        return run(chain, tensors, weight)

    monkeypatch.setattr(deferred, "run_lowered", spy)
    return seen


def on_both(function, axes=2, layout=torch.contiguous_format):
    """`function(x, conv, norm)` on the device and on the CPU."""
    layers = nn.ModuleList([getattr(nn, f"Conv{axes}d")(5, 5, 3, padding=1), getattr(nn, f"BatchNorm{axes}d")(5)])
    for tensor in (*layers[1].parameters(), layers[1].running_mean, layers[1].running_var):
        tensor.uniform_(0.5, 1.5)
    x, twins = torch.randn(2, 5, *[6] * axes).mul(10).to(memory_format=layout), copy.deepcopy(layers.eval()).to(DEVICE)
    return function(x.to(DEVICE), *twins), function(x, *layers)


FUSIONS = {
    "in place": (lambda x, conv, norm: norm(conv(x)).add_(x).relu_(), [["batch_norm", "sum", "relu"]]),
    "sum on the right": (lambda x, conv, norm: (x + norm(conv(x))).relu(), [["batch_norm", "sum", "relu"]]),
    "two branches": (lambda x, conv, norm: norm(conv(x)).add_(conv(x)), [[], ["batch_norm", "sum"]]),
    "a line": (lambda x, conv, norm: F.relu6(conv(F.leaky_relu(conv(x), 0.2))), [["leaky_relu"], ["hardtanh"]]),
    "out of order": (lambda x, conv, norm: norm(conv(x).relu()), [["relu"]]),
    "a scaled sum": (lambda x, conv, norm: torch.add(conv(x), x, alpha=2), [[]]),
    "a broadcast sum": (lambda x, conv, norm: conv(x) + x[:1], [[]]),
    "read twice": (lambda x, conv, norm: (y := conv(x)).relu() + y, [[]]),
    "two followers": (lambda x, conv, norm: (y := conv(x)).relu() * norm(y), [[]]),
    "still held": (lambda x, conv, norm: (y := norm(conv(x))).relu().flip(0) * y, [["batch_norm"]]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FUSIONS)
def test_each_convolution_runs_once_with_what_can_join_it(name, mode, runs):
    function, epilogues = FUSIONS[name]
    with mode():
        assert_agrees(*on_both(function))
    assert runs == epilogues


@pytest.mark.parametrize(
    ("axes", "layout"), [(1, torch.contiguous_format), (2, torch.channels_last), (3, torch.contiguous_format)]
)
def test_other_ranks_and_layouts_report_the_cpus_strides(axes, layout, runs):
    function, epilogues = FUSIONS["sum on the right"]
    result, expected = on_both(function, axes, layout)
    assert result.stride() == expected.stride()
    assert_agrees(result, expected)
    assert runs == epilogues


def test_a_joined_batch_norm_meets_the_absolute_bound(runs):
    result, expected = on_both(lambda x, _, norm: norm(through_convolution(x)))
    assert_agrees(result, expected, scaled=False)
    assert runs == [["batch_norm"]]


@pytest.mark.parametrize("activation", [F.relu, F.relu6, F.leaky_relu])
def test_nan_and_infinity_pass_through_an_epilogue(activation, runs):
    x, weight = torch.tensor([math.nan, math.inf, -math.inf, 1]).view(1, 1, 2, 2), torch.ones(2, 1, 1, 1)
    result = activation(F.conv2d(x.to(DEVICE), weight.to(DEVICE)))
    torch.testing.assert_close(result.cpu(), activation(x.expand(1, 2, 2, 2)), equal_nan=True)
    assert len(runs[0]) == 1


def test_cpu_tensors_are_read_at_once_since_their_writes_are_unseen():
    x, weight, mean, variance = torch.randn(1, 4, 3, 3), torch.randn(4, 4, 1, 1), torch.randn(4), torch.ones(4)
    other = x.clone()
    expected = F.batch_norm(F.conv2d(x, weight), mean, variance) + other
    result = F.batch_norm(F.conv2d(x, weight.to(DEVICE)), mean, variance) + other
    second = F.batch_norm(F.conv2d(x.to(DEVICE), weight.to(DEVICE)), mean, variance) + other
    for tensor in (x, mean, other):
        tensor.zero_()
    assert_agrees(result, expected)
    assert_agrees(second, expected)


def test_an_input_whose_storage_is_freed():
    x = torch.randn(2, 4, 3, 3)
    source = x.to(DEVICE)
    result = through_convolution(source)
    source.untyped_storage().resize_(0)
    assert_agrees(result, x)


def test_a_result_that_was_computed_in_inference_mode_can_be_written_outside_it():
    x = torch.randn(2, 4, 3, 3)
    result = through_convolution(x.to(DEVICE))
    with torch.inference_mode():
        torch.dpcpp.synchronize()
    assert_agrees(result.sigmoid_(), x.sigmoid())


def test_a_mode_that_came_later_has_no_say():
    x = torch.randn(2, 4, 3, 3)
    result = through_convolution(x.to(DEVICE))
    with FakeTensorMode():
        torch.dpcpp.synchronize()
    assert_agrees(result, x)


def test_bad_statistics_raise_at_once():
    result, wrong = through_convolution(torch.randn(2, 4, 3, 3).to(DEVICE)), torch.ones(3).to(DEVICE)
    with pytest.raises(RuntimeError, match="running_mean should contain 4 elements"):
        F.batch_norm(result, wrong, wrong)


def test_synchronize_runs_what_waits(runs):
    result = through_convolution(torch.randn(2, 4, 3, 3).to(DEVICE))
    assert not runs
    torch.dpcpp.synchronize()
    assert len(runs) == 1 and not memory.memory_of(result).deferred


def test_neither_a_long_line_nor_many_results_wait_without_limit(monkeypatch):
    monkeypatch.setattr(deferred.threading, "active_count", lambda: 1)
    x, identity = torch.randn(1, 4, 3, 3), torch.eye(4).view(4, 4, 1, 1).to(DEVICE)
    result = x.to(DEVICE)
    for _ in range(1000):
        result = F.conv2d(result, identity)
    assert_agrees(result, x)
    results = [F.conv2d(result, identity) for _ in range(100)]
    assert sum(memory.memory_of(each).deferred is not None for each in results) <= deferred._MOST_WAITING


@pytest.mark.parametrize("settings", [(3, 2, 1), (2,), ((3, 2), (1, 2), (1, 0), 1, True), (2, 1, 0, 2)], ids=str)
@pytest.mark.parametrize("axes", [2, 3])
def test_max_pool_of_a_result_in_the_kernels_layout(axes, settings):
    settings = [(*each, each[0])[:axes] if isinstance(each, tuple) else each for each in settings]
    x, pool = torch.randn(2, 1, *[7] * axes), getattr(F, f"max_pool{axes}d")
    x.view(-1)[::17] = math.nan
    held = getattr(F, f"conv{axes}d")(x.to(DEVICE), torch.ones(3, 1, *[1] * axes).to(DEVICE))
    result, expected = pool(held, *settings), pool(held.cpu(), *settings)
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    with pytest.raises(RuntimeError, match="Output size is too small"):
        pool(held, 9)

"""Work is cut for more threads than any test machine has. Only the plans are looked at."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
from tests.support.harness import thread_count
from tests.support.modules import Function
from torchweld._kernels.copy import Interleave
from torchweld._kernels.inner_product import ScaleRows
from torchweld._kernels.map_reduce import MapReduce
from torchweld._kernels.transpose import Transpose
from torchweld._runtime.program import Program

THREADS = 64
LAYERS = {
    "linear": lambda: (nn.Linear(768, 3072), (128, 768)),
    "narrow linear": lambda: (nn.Linear(3072, 768), (197, 3072)),
    "one token": lambda: (nn.Linear(1024, 8192), (1, 1024)),
    "first convolution": lambda: (nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 224, 224)),
    "pointwise": lambda: (nn.Conv2d(256, 1024, 1), (1, 256, 14, 14)),
    "small image": lambda: (nn.Conv2d(512, 512, 3, padding=1), (1, 512, 7, 7)),
    "winograd": lambda: (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 56, 56)),
    "winograd on a small image": lambda: (nn.Conv2d(256, 256, 3, padding=1), (1, 256, 14, 14)),
    "long convolution": lambda: (nn.Conv1d(32, 32, 11, padding=5), (1, 32, 8192)),
    "depthwise": lambda: (nn.Conv2d(384, 384, 7, padding=3, groups=384), (1, 384, 14, 14)),
    "attention": lambda: (Function(lambda x: F.scaled_dot_product_attention(x, x, x)), (1, 12, 197, 64)),
    "norm": lambda: (nn.LayerNorm(768), (512, 768)),
    "pool": lambda: (nn.MaxPool2d(3, 2, 1), (2, 64, 112, 112)),
}


def _is_copy(kernel):
    is_plain_formula = isinstance(kernel, MapReduce) and not kernel.formula.args
    return is_plain_formula or isinstance(kernel, (Interleave, Transpose, ScaleRows))


@pytest.fixture
def task_counts(monkeypatch):
    """Of the steps that are not copies, in each program. Only those that pack weights run."""
    programs = []

    def note(self, stage, tensors, *rest):
        if not tensors:  # a layer's kernel is chosen by what these find
            return run_launches(self, stage, tensors, *rest)
        programs.append(self.counts)
        tensors.update({slot: torch.empty_strided(view.shape, view.strides) for slot, view in stage.makes})

    def count(self, steps, *rest):
        build(self, steps, *rest)
        self.counts = [step.tasks for step in steps if not _is_copy(step.kernel)]

    build, run_launches = Program.__init__, Program._run_launches
    monkeypatch.setattr(Program, "__init__", count)
    monkeypatch.setattr(Program, "_run_launches", note)
    monkeypatch.setattr("torchweld._frontend.compiled.difference", lambda *_: "")
    return programs


def _assert_fills_the_threads(tasks):
    """A step's tasks differ by at most a row or a panel, so it is their number that leaves threads idle."""
    assert tasks / (math.ceil(tasks / THREADS) * THREADS) >= 0.75, tasks


@pytest.mark.parametrize("name", LAYERS)
def test_a_large_layer(task_counts, name):
    layer, shape = LAYERS[name]()
    with thread_count(THREADS), torch.no_grad():
        torchweld.optimize(layer.eval())(torch.zeros(shape))
    _assert_fills_the_threads(task_counts[-1][0])


@pytest.mark.parametrize(("channels", "size"), [(64, 56), (512, 7)])
def test_a_weights_gradient(task_counts, channels, size):
    def gradient(x):
        weight = x.new_empty(channels, channels, 3, 3)
        return torch.ops.aten.convolution_backward(
            x, x, weight, None, [1], [1], [1], False, [0], 1, [False, True, False]
        )[1]

    with thread_count(THREADS), torch.no_grad():
        torchweld.optimize(Function(gradient).eval())(torch.zeros(16, size, size, channels).movedim(-1, 1))
    _assert_fills_the_threads(task_counts[-1][0])

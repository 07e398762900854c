"""A new batch size or length needs a plan and nothing else."""

import gc
import itertools
import weakref

import pytest
import torch
import transformers as hf
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, assert_same_call, net
from tests.serving import tiny
from torchweld._backends.native import engine
from torchweld._codegen import jit
from torchweld._frontend.forward import forwards_of
from torchweld._plan import store


def _plans(fast):
    return forwards_of(fast)[""].compiled()[0].latest.executable.plans


def test_no_batch_or_length_is_captured_or_compiled_again():
    model = tiny.bert(layers=2)
    fast = torchweld.optimize(model)
    fast(**tiny.tokens(2, 9))
    kernels = len(jit._codes)
    for shape in ((1, 2), (1, 512), (3, 2), (1, 7), (16, 33), (3, 512), (2, 9)):
        assert_same_call(fast, model, **tiny.tokens(*shape))
    assert len(jit._codes) == kernels
    assert_same_call(fast, model, **tiny.tokens(40, 2))  # whose mask has kernels of its own, along the batch
    assert torchweld.explain(fast).captures == 1
    for shape in ((3, 1), (1, 1)):  # transformers' attention branches on a length of one
        assert_same_call(fast, model, **tiny.tokens(*shape))
    assert torchweld.explain(fast).captures == 2
    assert_only_kernels_ran(fast)


def _convnext():
    return hf.ConvNextModel(hf.ConvNextConfig(hidden_sizes=[8, 16], depths=[1, 1], num_stages=2))


def _swin():
    return hf.SwinModel(hf.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4))


def _plain():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize(
    ("build", "first", "captures"), [(_plain, 1, 1), (_plain, 20, 1), (_convnext, 1, 2), (_swin, 2, 2)]
)
def test_an_image_model_takes_every_batch_after_one_example(build, first, captures):
    torch.set_num_threads(1)  # where torch switches between the most convolutions
    model = build().eval()
    fast = torchweld.optimize(model)
    torchweld.warmup(fast, [torch.randn(first, 3, 32, 32)], strict=True)
    for batch in (1, 2, 15, 16, 17):
        assert_same_call(fast, model, torch.randn(batch, 3, 32, 32))
    assert torchweld.explain(fast).captures <= captures


def test_plans_are_let_go_and_their_time_is_kept(monkeypatch):
    monkeypatch.setattr(store, "MAX_PLANS", 10)
    fast = torchweld.optimize(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).eval())
    fast(torch.randn(4000, 1, 8))
    first, seconds = weakref.ref(next(iter(_plans(fast).values()))), torchweld.explain(fast).steps[0].seconds
    for shape in itertools.product(range(1, 11), repeat=2):
        fast(torch.randn(*shape, 8))
    gc.collect()
    stencils = fast.forward.compiled()[0].latest.executable._stencils
    assert first() is None and len(_plans(fast)) == 10
    assert len(stencils.recent) + len(stencils.older) <= 10 * len(stencils.likenesses)
    assert torchweld.explain(fast).steps[0].seconds > seconds


def test_plans_that_hold_large_values_are_fewer():
    def forward(self, x):
        places = torch.arange(x.shape[0], dtype=x.dtype)
        return (places[:, None] - places).abs() @ x

    fast = torchweld.optimize(net(forward))
    for length in range(1200, 1215):
        fast(torch.randn(length, 2))
    assert len(_plans(fast)) == 8


def test_like_nodes_are_planned_once(monkeypatch):
    fast, planned, plan = torchweld.optimize(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))), [], engine.plan
    fast(torch.randn(2, 8))
    monkeypatch.setattr(engine, "plan", lambda planner, node: planned.append(node) or plan(planner, node))
    fast(torch.randn(7, 8))
    assert 1 <= len(planned) <= 3  # the first layer reads an input, and the last writes a result


def test_like_nodes_on_one_tensor_and_on_two_do_not_share_steps():
    def forward(self, x, y):
        return x[0] * x[1].sin(), x[0] * y[1].sin(), y[0] * x[1].sin()

    fast = torchweld.optimize(net(forward))
    for width in (5, 6, 5):
        x, y = torch.randn(2, 2, width)
        assert_same(fast(x, y), forward(None, x, y))
    assert_only_kernels_ran(fast)

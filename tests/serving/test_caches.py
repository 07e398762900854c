"""A key-value cache is changed as eager changes it."""

import copy

import pytest
import torch
import transformers as hf

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, assert_same_error, net, reasons
from tests.serving import tiny


def _attend(self, x, cache):
    keys, values = cache.update(x * 2, x + 1, 0)
    return (keys * values).sum(2) + cache.get_seq_length(), cache


def _contents(cache):
    return [vars(layer) for layer in cache.layers]


def _sliding():
    return hf.Cache(layers=[hf.cache_utils.DynamicSlidingWindowLayer(sliding_window=4)])


@pytest.mark.parametrize("new_cache", [hf.DynamicCache, _sliding])
def test_the_callers_cache_is_filled_in_place(new_cache):
    model = net(_attend)
    fast, mine, theirs = torchweld.optimize(model), new_cache(), new_cache()
    layers = mine.layers
    for length in (2, *[1] * 20):
        x = torch.randn(2, 3, length, 4)
        result, returned = fast(x, mine)
        assert_same(result, model(x, theirs)[0])
        assert_same(_contents(mine), _contents(theirs))
        assert returned is mine and mine.layers is layers
    assert not any("Dynamo" in reason for reason in reasons(fast)), reasons(fast)
    assert 0 < torchweld.explain(fast).captures <= 6


def test_layers_that_stop_growing_together_are_told_apart():
    model = net(lambda self, cache: [layer.keys.sum(2) / layer.keys.shape[2] for layer in cache.layers])
    fast = torchweld.optimize(model)
    for lengths in ((3, 3), (4, 4), (4, 6), (2, 5)):
        cache = hf.DynamicCache([(torch.randn(2, 2, n, 4), torch.randn(2, 2, n, 4)) for n in lengths])
        assert_same(fast(cache), model(cache))
    assert torchweld.explain(fast).captures == 2
    assert_only_kernels_ran(fast)


def test_a_returned_cache_is_the_callers_and_a_refused_call_leaves_it_whole():
    model = tiny.gpt2()
    fast, prompt = torchweld.optimize(model), torch.randint(50, (2, 5))
    mine, again, theirs = (each(prompt).past_key_values for each in (fast, fast, model))
    assert_same(fast(prompt[:, :1], mine).logits, model(prompt[:, :1], theirs).logits)
    assert (mine.get_seq_length(), again.get_seq_length()) == (6, 5)
    assert_only_kernels_ran(fast)
    before = copy.deepcopy(mine)
    assert_same_error(fast, model, torch.full((2, 1), 99), mine)
    assert_same(_contents(mine), _contents(before))


def test_gradients_reach_through_a_cache():
    model = net(lambda self, x, cache: _attend(self, self.layer(x), cache)[0], layer=torch.nn.Linear(4, 4))
    fast, steps, gradients = torchweld.optimize(model), torch.randn(2, 2, 3, 1, 4), []
    for each in (fast, model):
        with torch.enable_grad():
            cache = hf.DynamicCache()
            results = [each(x, cache) for x in steps]
            gradients.append(torch.autograd.grad(results[-1].sum(), model.layer.weight))
    assert_same(*gradients)
    assert_only_kernels_ran(fast)

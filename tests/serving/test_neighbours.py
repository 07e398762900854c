"""A capture changes nothing for the threads around it."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_only_kernels_ran, assert_same, net

IDS = torch.arange(10).view(2, 5)


@contextlib.contextmanager
def beside(work):
    """Another thread repeats `work`. Gives the list of its results."""
    stop, results = threading.Event(), []

    def repeat():
        while not stop.is_set():
            results.append(work())
            time.sleep(0.001)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield results
        finally:
            stop.set()
            running.result()


def deep():
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))).eval()


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()


MODELS = {
    "plain": deep,
    "dropout": lambda: nn.Sequential(deep(), nn.Dropout()).train(),
    "under Dynamo": lambda: net(lambda m, x: m.deep(x) if x.sum() > 0 else x, deep=deep()),
}


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_no_random_number_is_drawn_twice(kind):
    fast, x = torchweld.optimize(MODELS[kind]()), torch.ones(2, 8)
    with beside(lambda: (random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item())) as draws:
        fast(x), fast(x)
        time.sleep(0.05)
    assert [len(set(each)) for each in zip(*draws)] == [len(draws)] * 3


@pytest.mark.parametrize("kind", ["plain", "under Dynamo"])
@torch.no_grad()
def test_other_threads_do_not_see_the_trace(kind):
    with beside(lambda: (torch.compiler.is_compiling(), nn.modules.activation._is_make_fx_tracing())) as flags:
        torchweld.optimize(MODELS[kind]())(torch.ones(2, 8))
    assert set(flags) == {(False, False)}


@pytest.mark.parametrize("kind", ["plain", "under Dynamo"])
@torch.no_grad()
def test_eager_requests_keep_their_own_hidden_states(kind):
    model = bert()

    def request(length):
        return lambda: [
            h.shape[1] for h in model(torch.ones(1, length).long(), output_hidden_states=True).hidden_states
        ]

    request(3)()
    with beside(request(3)) as short, beside(request(9)):
        torchweld.optimize(MODELS[kind]())(torch.ones(2, 8))
    assert short and all(lengths == [3, 3, 3] for lengths in short)


def test_first_calls_from_four_threads():
    fast = torchweld.optimize(bert())
    extras = [{}, {"attention_mask": torch.ones_like(IDS)}, {"token_type_ids": IDS * 0}, {}]

    @torch.no_grad()
    def count(extra):
        return len(fast(input_ids=IDS, output_hidden_states=True, **extra).hidden_states)

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(count, extras), *map(count, extras)] == [3] * 8
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize("create_graph", [False, True], ids=["compiled", "replayed in eager"])
@torch.enable_grad()
def test_a_backward_has_its_forwards_random_numbers(create_graph):
    model = net(
        lambda m, x: nn.functional.dropout(x * m.weight) * torch.rand_like(x), weight=nn.Parameter(torch.ones(9999))
    )
    fast, x = torchweld.optimize(model.train()), torch.ones(9999)
    with beside(lambda: torch.rand((), dtype=torch.float64).item()) as draws:
        results = [fast(x) for _ in range(3)]
        assert_kernels_ran(fast)
        for result in results:
            time.sleep(0.005)
            assert_same(torch.autograd.grad(result.sum(), fast.weight, create_graph=create_graph)[0].data, result.data)
    assert not torch.equal(results[1], results[2])
    assert len(set(draws)) == len(draws)


@torch.no_grad()
def test_a_seed_gives_eagers_numbers_once_other_threads_have_stopped_drawing():
    model = net(lambda m, x: nn.functional.dropout(x)).train()
    fast, x = torchweld.optimize(model), torch.ones(1 << 22)
    with ThreadPoolExecutor(1) as idle:
        idle.submit(int).result()
        with beside(lambda: torch.rand(())):
            for _ in range(3):
                fast(x)
        torch.manual_seed(0)
        expected = model(x), torch.rand(())
        torch.manual_seed(0)
        assert_same((fast(x), torch.rand(())), expected)
    assert_kernels_ran(fast)

"""A size that was not seen before gets its plan from a template, with no engine asked."""

import random

import pytest
import torch
import transformers as hf
from torch import nn

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_same, assert_same_call, assert_same_error, net
from tests.serving import tiny
from torchweld._plan.plan import Plan


@pytest.fixture
def planned(monkeypatch):
    """The plans that were made by walking the graph."""
    plans, build = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda plan, *rest: plans.append(plan) or build(plan, *rest))
    return plans


def lengths(count=40):
    return random.Random(0).sample(range(2, 120), count)


def roberta():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.RobertaModel(hf.RobertaConfig(vocab_size=200, **sizes)).eval()


@pytest.mark.parametrize("build", [lambda: tiny.bert(layers=2), roberta], ids=["native", "with a step in ATen"])
def test_new_lengths_and_batches(build, planned):
    model = build()
    fast = torchweld.optimize(model)
    for length in lengths():
        assert_same_call(fast, model, **tiny.tokens(2 + length % 3, length))
        assert_kernels_ran(fast)
    assert len(planned) <= 10


def test_a_reply_is_not_planned_for_each_token(planned):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, **sizes)).eval()
    options = {"min_new_tokens": 70, "max_new_tokens": 70, "do_sample": False}
    prompt = torch.arange(5)[None]
    assert_same(torchweld.optimize(model).generate(prompt, **options), model.generate(prompt, **options))
    assert 0 < len(planned) <= 12


@pytest.mark.parametrize(
    "take",
    [lambda x, n: x[:, :n], lambda x, n: x[:, :n].contiguous(), lambda x, n: x[:, : 2 * n : 1 + n % 2][:, :n]],
    ids=["a slice", "dense", "two layouts"],
)
def test_inputs_with_any_strides(take, planned):
    model = net(lambda m, x: (m.layer(x[:, 1:]) + x[:, :-1]).softmax(1), layer=nn.Linear(8, 8))
    fast = torchweld.optimize(model)
    for length in lengths():
        assert_same_call(fast, model, take(torch.randn(3, 240 + length, 8), length + 1))
    assert len(planned) <= 12


def test_a_weight_changes_under_all_plans_and_none_is_made_again(planned):
    model = tiny.bert(layers=1)
    fast, calls = torchweld.optimize(model), [tiny.tokens(2, length) for length in (20, 30, 40)]
    for call in calls:
        fast(**call)
    planned.clear()
    for weight in (model.encoder.layer[0].output.dense.weight, model.embeddings.position_embeddings.weight):
        weight.data = torch.randn_like(weight) / 5
        for call in (*calls, tiny.tokens(2, 21 + weight.shape[0] % 7)):
            assert_same_call(fast, model, **call)
            assert_kernels_ran(fast)
    assert not planned


def test_a_size_at_which_eager_raises():
    model = net(lambda m, x: x + m.table[torch.arange(x.shape[0])], table=nn.Parameter(torch.randn(30, 4)))
    fast = torchweld.optimize(model)
    for length in (20, 25, 30):
        assert_same_call(fast, model, torch.randn(length, 4))
    assert_same_error(fast, model, torch.randn(31, 4))


def test_the_report_has_the_latest_shape():
    fast = torchweld.optimize(nn.Linear(8, 8))
    for rows in (20, 30, 40):
        fast(torch.randn(rows, 8))
    assert [step.shape for step in torchweld.explain(fast).steps] == [(40, 8)]


def test_repeated_layers_are_of_one_kind_to_the_stencils():
    fast = torchweld.optimize(nn.Sequential(*[nn.Linear(8, 8) for _ in range(6)]).eval())
    with torch.no_grad():
        fast(torch.randn(2, 8))
    (executable,) = fast.forward.compiled()[0].executables()
    kinds = [each.kind for each in executable._stencils.likenesses.values()]
    assert len(kinds) == 6 and len(set(kinds)) <= 2  # the last is a result

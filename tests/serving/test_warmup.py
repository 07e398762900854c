import logging

import pytest
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_same_call, assert_same_error, net, with_torch_compile


def _scaled():
    return net(lambda self, x, scale=1.0: self.layer(x) * (scale if x.shape[0] < 10 else -scale), layer=nn.Linear(4, 3))


def test_examples_are_tensors_tuples_or_dicts_and_each_capture_is_logged_with_its_cause(caplog):
    fast, x = torchweld.optimize(_scaled()), torch.randn(2, 4)
    with caplog.at_level(logging.INFO, "torchweld"):
        torchweld.warmup(fast, iter([x, x[:1], torch.randn(12, 4), x[None], (x, 2.0), {"x": x}]))
    causes = [record.getMessage() for record in caplog.records]
    assert torchweld.explain(fast).captures == torchweld.explain(fast).to_dict()["captures"] == len(causes) == 5
    assert "first call" in causes[0] and "= 12 is axis 0 of input 0" in causes[1] and "rank" in causes[2]


def test_a_strict_model_takes_new_shapes_and_weights_and_refuses_captures():
    model, x = _scaled(), torch.randn(2, 4)
    fast = torchweld.optimize(model)
    torchweld.warmup(fast, [x], strict=True)
    for _ in range(20):  # more than would otherwise leave the model to Dynamo
        for arguments in ((torch.randn(12, 4),), (x[None],), (x, torch.rand(()).item())):
            with pytest.raises(torchweld.StrictError, match="needs a new capture"):
                fast(*arguments)
    with pytest.raises(torchweld.StrictError, match="gradient mode"), torch.enable_grad():
        fast(x)
    model.layer.weight.mul_(2)
    with torch.inference_mode():
        assert_same_call(fast, model, torch.randn(7, 4))
    assert torchweld.explain(fast).captures == 1
    torchweld.warmup(fast, [(x, 2.0)])
    assert_same_call(fast, model, x[None])


def test_a_strict_model_refuses_a_later_fallback():
    fast, x = torchweld.optimize(_scaled()), torch.randn(2, 4)
    torchweld.warmup(fast, [x], strict=True)
    with pytest.raises(torchweld.StrictError, match="transform"):
        torch.vmap(fast)(x[None])
    with pytest.raises(torchweld.StrictError, match="hooks"), torch.enable_grad(), torch.autograd.graph.save_on_cpu():
        fast(x)


def test_bad_input_to_a_strict_model_still_gets_eagers_error():
    model = nn.Embedding(5, 4).eval()
    fast = torchweld.optimize(model)
    torchweld.warmup(fast, [torch.tensor([1, 2])], strict=True)
    assert_same_error(fast, model, torch.tensor([1, 9]))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [(lambda self, x: x.sort().values + 1, "sort"), (lambda self, x: x * x.sum().item(), "values")],
)
def test_examples_that_fall_back_fail_a_strict_warmup_and_leave_the_model_lenient(forward, cause):
    model = net(forward)
    fast = torchweld.optimize(model)
    with pytest.raises(torchweld.StrictError, match=cause):
        torchweld.warmup(fast, [torch.randn(4)], strict=True)
    assert_same_call(fast, model, torch.randn(4))


def test_warmup_changes_neither_buffers_nor_examples():
    model = net(lambda self, x: x.mul_(2) + self.calls.add_(1), calls=torch.zeros(1))
    x = torch.ones(3)
    torchweld.warmup(torchweld.optimize(model), [x])
    assert (x.tolist(), model.calls.item()) == ([1, 1, 1], 0)


def test_bad_input_under_dynamo_gets_eagers_error():
    model = net(lambda self, x: self.layer(x * x.sum().item()), layer=nn.Linear(4, 3))
    fast = torchweld.optimize(model)
    assert_same_call(fast, model, torch.randn(2, 4))
    assert_same_error(fast, model, torch.randn(2, 5))
    assert_same_call(fast, model, torch.randn(3, 4))
    assert any("Dynamo" in step.reason for step in torchweld.explain(fast).fallbacks)


def test_bad_arguments():
    model, x = _scaled(), torch.randn(2, 4)
    with pytest.raises(TypeError, match="warmup takes a model from"):
        torchweld.warmup(model, [x])
    with pytest.raises(TypeError, match=r"try \[batch\]"):
        torchweld.warmup(torchweld.optimize(model), x)
    with pytest.raises(TypeError, match="warmup batch 1 is a str"):
        torchweld.warmup(torchweld.optimize(model), [x, "text"])
    with pytest.raises(TypeError, match="captures by itself"):
        torchweld.warmup(with_torch_compile(model), [x], strict=True)

"""Recurrent layers run on kernels, at any length."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same, assert_same_call, net, reasons
from tests.support.precision import error

LAYERS = {
    "lstm": lambda: nn.LSTM(7, 21),
    "stacked, both ways": lambda: nn.LSTM(7, 20, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "projected": lambda: nn.LSTM(7, 19, 2, bidirectional=True, proj_size=5),
    "projected, no bias": lambda: nn.LSTM(7, 19, bias=False, proj_size=18),
    "gru": lambda: nn.GRU(7, 13, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(7, 9, 2, bias=False, batch_first=True),
    "relu": lambda: nn.RNN(7, 33, nonlinearity="relu", bidirectional=True),
}


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_any_batch_and_length_with_a_state_or_without(name):
    model = LAYERS[name]().eval()
    fast = torchweld.optimize(model)
    for shape in ((5, 3), (9, 2), (60, 53), (1, 1), (4,)):
        assert_same_call(fast, model, x := torch.randn(*shape, 7))
        assert_same(fast(x, state := model(x)[1]), model(x, state))
    assert_only_kernels_ran(fast)
    captures = torchweld.explain(fast).captures
    assert_same_call(fast, model, torch.randn(17, 11, 7))
    assert torchweld.explain(fast).captures == captures


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("name", ["projected", "gru"])
def test_packed_sequences(name, is_sorted):
    def forward(self, x, lengths):
        output, state = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        return pad_packed_sequence(output)[0], state

    model = net(forward, layer=LAYERS[name]())
    fast = torchweld.optimize(model)
    for lengths in map(torch.tensor, ([6, 4, 4, 1], [9, 2], [*range(55, 0, -1)], [3])):
        x, lengths = torch.randn(int(lengths[0]), len(lengths), 7), lengths if is_sorted else lengths.flip(0)
        assert_same(fast(x, lengths), model(x, lengths))
    assert any("recur" in step.operators and step.engine == "native" for step in torchweld.explain(fast).steps)
    assert not any(step.module == "layer" for step in torchweld.explain(fast).fallbacks)


def test_a_state_for_another_batch_raises():
    fast, packed = torchweld.optimize(nn.GRU(7, 4).eval()), pack_padded_sequence(torch.randn(4, 3, 7), [4, 2, 2])
    for x in (torch.randn(4, 3, 7), packed):
        fast(x, torch.zeros(1, 3, 4))
        with pytest.raises(RuntimeError, match="Expected hidden size"):
            fast(x, torch.zeros(1, 2, 4))


def test_nan_and_new_weights():
    model, x = LAYERS["relu"]().eval(), torch.randn(6, 3, 7)
    fast = torchweld.optimize(model)
    fast(x)
    x[2, 1, 0] = torch.nan
    model.weight_hh_l0.data.mul_(0.5)
    torch.testing.assert_close(fast(x), model(x), equal_nan=True, atol=1e-5, rtol=1e-4)
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize("trains", [False, True])
def test_gradients_are_eagers(trains):
    model, x = LAYERS["gru"]().train(trains), torch.randn(5, 3, 7)
    fast = torchweld.optimize(model)
    with torch.enable_grad():
        for _ in range(2):
            found = [torch.autograd.grad(each(x)[0].square().sum(), model.weight_hh_l0) for each in (fast, model)]
            torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert any("trains in ATen" in reason for reason in reasons(fast))


@pytest.mark.parametrize("options", [{}, {"dtype": torch.int8}, {"engine": "aten"}], ids=str)
def test_a_saved_tagger(options, tmp_path):
    layers = {"words": nn.Embedding(20, 7), "layer": LAYERS["projected"](), "head": nn.Linear(10, 3)}
    model = net(lambda self, x: self.head(self.layer(self.words(x))[0]), **layers)
    fast, tokens = torchweld.optimize(model, **options), torch.randint(20, (12, 5))
    fast(tokens[:4, :3])
    torchweld.save(fast, tmp_path / "tagger.weld")
    assert error(torchweld.load(tmp_path / "tagger.weld")(tokens), model(tokens)) < (
        0.02 if "dtype" in options else 1e-5
    )

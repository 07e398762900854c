"""A loaded model does what the saved one did."""

import copy
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils import _pytree as pytree

import torchweld
from tests.frontend.parity import assert_kernels_ran, assert_only_kernels_ran, assert_same, assert_same_error, net
from tests.serialize.forging import parts_of
from tests.serialize.models import Sampler, bert, mlp, saved, tokens
from tests.support.field_cases import CASES
from tests.support.precision import error
from torchweld._codegen.isa import ISAS
from torchweld._serialize import loading


def assert_same_bits(actual, expected):
    assert_same(pytree.tree_leaves(actual), pytree.tree_leaves(expected), tolerance=0)


@pytest.fixture(scope="module")
def berts(tmp_path_factory):
    with torch.no_grad():
        return saved(bert(), tmp_path_factory.mktemp("bert") / "bert.weld", tokens(), attention_mask=tokens().sign())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_each_precision_gives_the_same_bits_at_any_size(precision, path):
    torch.manual_seed(0)
    layers = nn.Conv1d(4, 16, 3), nn.BatchNorm1d(16), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(16, 8)
    x = torch.randn(2, 4, 12)
    options = {"fp32": {}, "bf16": {"dtype": torch.bfloat16}, "int8": {"dtype": torch.int8, "calibration": [x]}}
    fast, loaded = saved(nn.Sequential(*layers).eval(), path, x, options=options[precision] | {"engine": "native"})
    inputs = x, torch.randn(5, 4, 30), torch.randn(1, 4, 7)
    for each in inputs:
        assert_same_bits(loaded(each), fast(each))
    assert_only_kernels_ran(loaded)
    report = torchweld.explain(loaded)
    assert ("rounded weights" in report.measured_on) == (precision == "int8")  # where these inputs clip
    assert {step.precision.split()[0] for step in report.steps if "convolution" in step.operators} == {precision}
    if precision == "int8":
        errors = [error(loaded(each), loaded.forward.in_aten((each,), {})()) for each in inputs[1:]]
        assert report.error in [pytest.approx(each, rel=1e-3) for each in errors]
    else:
        assert report.error == torchweld.explain(fast).error


def test_calibration_is_enough_of_a_call(path):
    x = torch.randn(4, 16)
    fast = torchweld.optimize(mlp(), dtype=torch.int8, calibration=[x])
    torchweld.save(fast, path)
    loaded = torchweld.load(path)
    assert_same_bits(loaded(x), fast(x))
    assert torchweld.recipe_of(loaded) == torchweld.recipe_of(fast)
    assert parts_of(path)[0]["traces"][0]["example"][0][1] == 16


@pytest.mark.parametrize(
    "name", ["add_onto_view", "add_onto_caller_tensor", "nan_relu_pool", "tied_and_read_weights", "double_layer"]
)
def test_field_case(name, path):
    model, args = CASES[name]()
    fast, loaded = saved(model, path, *copy.deepcopy(args))
    own_args = copy.deepcopy(args)
    assert_same_bits((loaded(*own_args), own_args), (fast(*args), args))
    assert_kernels_ran(loaded)


def test_an_image_model_takes_other_sizes_batches_and_layouts(path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU()).eval().to(memory_format=torch.channels_last)
    _, loaded = saved(model, path, torch.randn(1, 3, 12, 12))
    for x in (torch.randn(2, 3, 21, 10), torch.randn(40, 3, 9, 9), torch.randn(2, 9, 9, 3).permute(0, 3, 1, 2)):
        torch.testing.assert_close(loaded(x), model(x))
    assert_only_kernels_ran(loaded)


@pytest.mark.parametrize("shape", [(2, 9), (1, 1), (3, 1), (1, 24)])
def test_a_transformer_takes_every_length(berts, shape):
    fast, loaded = berts
    ids, mask = tokens(*shape), torch.ones(shape, dtype=torch.int64)
    assert_same(loaded(ids, mask).to_tuple(), fast(ids, attention_mask=mask).to_tuple())
    assert_only_kernels_ran(loaded)


def test_keywords_may_come_in_any_order_and_defaults_may_be_spelt_out(berts):
    fast, loaded = berts
    output = loaded(token_type_ids=None, attention_mask=tokens().sign(), input_ids=tokens())
    assert_same_bits(output, fast(tokens(), attention_mask=tokens().sign()))


def test_a_model_output_is_read_by_key_attribute_and_index(berts):
    output = pickle.loads(pickle.dumps(berts[1](tokens(), tokens().sign())))
    assert output["last_hidden_state"] is output.last_hidden_state is output[0] is output[:1][0]
    assert list(output) == ["last_hidden_state", "pooler_output"]
    assert output.hidden_states is None and not hasattr(output, "logits")
    assert pytree.tree_map(torch.Tensor.double, output).pooler_output.dtype == torch.float64
    assert "transformers" not in type(output).__module__


def test_other_calls_are_refused_with_those_that_are_taken(berts):
    with pytest.raises(ValueError, match=r"(?s)int64\[1, 25\].*It takes:.*input_ids=int64\[s\d, s\d\].*24.*then save"):
        berts[1](tokens(1, 25), tokens(1, 25))
    with pytest.raises(ValueError, match=r"(?s)output_hidden_states=True.*It takes"):
        berts[1](tokens(), tokens(), output_hidden_states=True)
    with pytest.raises(ValueError, match="int32"):
        berts[1](tokens().int(), tokens())
    with pytest.raises(ValueError, match="under autocast"), torch.autocast("cpu"):
        berts[1](tokens(), tokens())
    with pytest.raises(AttributeError, match=r"generate.*torchweld\.optimize"):
        berts[1].generate(tokens())


def test_bad_input_raises_eagers_error(berts):
    berts[1](tokens(), tokens())
    assert_same_error(berts[1], bert(), tokens() + 12, tokens())


def test_a_branch_on_sizes_is_never_taken_wrongly(path):
    model = net(lambda self, x: x + 1 if x.shape[0] % 3 else x * 2)
    _, loaded = saved(model, path, torch.ones(4))
    assert_same(loaded(torch.full((50,), 3.0)), torch.full((50,), 4.0))
    with pytest.raises(ValueError, match="no graph for the call"):
        loaded(torch.ones(6))


def test_a_size_that_the_model_fixes_is_not_traced_for_value_after_value(path):
    saved(net(lambda self, x: x * int(x.shape[0])), path, torch.ones(4))
    assert [trace["example"] for trace in parts_of(path)[0]["traces"]] == [[[4]], [[1]]]


def test_several_kinds_of_call_share_their_weights(path):
    model = net(
        lambda self, x, pair=None, power=1: self.layer(x + pair[0] * pair[1] if pair else x) ** power, layer=mlp()
    )
    fast, x, y = torchweld.optimize(model), torch.randn(3, 16), torch.randn(3, 16)
    calls = [((x,), {}), ((x,), {"power": 2}), ((x, (y, y)), {})]
    for args, kwargs in calls:
        fast(*args, **kwargs)
    torchweld.save(fast, path)
    loaded = torchweld.load(path)
    for args, kwargs in calls:
        assert_same_bits(loaded(*args, **kwargs), fast(*args, **kwargs))
    for args, kwargs in [((x,), {"power": 3}), ((x,), {"power": 2.0}), ((x, (x, y)), {})]:
        with pytest.raises(ValueError, match="no graph for the call"):
            loaded(*args, **kwargs)
    torch.testing.assert_close(parts_of(path)[1], dict(model.state_dict()), atol=0, rtol=0)


def test_results_keep_their_structure(path):
    pair = namedtuple("Pair", "left right")

    @dataclass
    class Scores:
        value: torch.Tensor
        missing: torch.Tensor | None = None

    pytree.register_dataclass(Scores)
    model = net(lambda self, x: [pair(x + 1, x.shape), Scores(-x), {1: x, "w": self.w}, None, "text"], w=torch.ones(2))
    x = torch.randn(5, 3)
    row, scores, table, *rest = saved(model, path, torch.randn(2, 3))[1](x)
    assert_same([row.left, row[1], scores.value, table["w"], rest], [x + 1, x.shape, -x, model.w, [None, "text"]])
    assert table[1] is x and scores.missing is None


def test_buffers_keep_updating_and_are_saved_again_as_they_are(path):
    def forward(self, x):
        self.total += x.sum(0)
        return self.total * 2

    _, loaded = saved(nn.Sequential(net(forward, total=torch.zeros(3))).eval(), path, torch.ones(2, 3))
    assert loaded(torch.ones(1, 3)).tolist() == [6, 6, 6]
    torchweld.save(loaded, path)
    for again in (torchweld.load(path), loaded):
        assert again(torch.ones(4, 3)).tolist() == [14, 14, 14]
    loaded.load_state_dict({"0.total": torch.zeros(3)})
    assert loaded(torch.ones(1, 3)).tolist() == [2, 2, 2]
    loaded.get_submodule("0").total = torch.zeros(2)
    with pytest.raises(ValueError, match="must keep the shape"):
        loaded(torch.ones(1, 3))


def test_saving_gives_the_same_bytes_and_leaves_the_model_as_it_was(path, tmp_path):
    model = Sampler().eval()
    fast, loaded = saved(model, path, tokens())
    state = torch.get_rng_state()
    for source in (fast, loaded):
        torchweld.save(source, tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == path.read_bytes()
    assert model.calls == 1 and torch.equal(torch.get_rng_state(), state)


def test_the_weights_are_those_of_the_moment_of_saving(path):
    model, x = mlp(), torch.randn(2, 16)
    fast, before = saved(model, path, x)
    expected = fast(x)
    model[0].weight.mul_(2)
    torchweld.save(fast, path)
    assert_same_bits([before(x), torchweld.load(path)(x)], [expected, fast(x)])


def test_gradients_are_refused_and_not_lost(path):
    with torch.enable_grad():
        _, loaded = saved(mlp(), path, torch.randn(2, 16))
        assert not loaded(torch.randn(2, 16)).requires_grad
        with pytest.raises(RuntimeError, match="no gradients"):
            loaded(torch.randn(2, 16, requires_grad=True))
    with pytest.raises(RuntimeError, match="for inference"):
        loaded.train()


def test_warmup_threads_and_copies(path):
    fast, loaded = saved(mlp(), path, torch.randn(2, 16))
    batches = [torch.randn(size, 16) for size in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        assert_same_bits(list(pool.map(loaded, batches)), list(map(fast, batches)))
    with torch.inference_mode():
        twin = pickle.loads(pickle.dumps(loaded))
        torchweld.warmup(twin, batches[:1], strict=True)
    assert_same_bits(twin(batches[5]), fast(batches[5]))
    assert_only_kernels_ran(twin)
    assert torchweld.explain(twin).captures == 0


def test_nan_goes_through_int8_unless_the_model_is_strict(path):
    x = torch.randn(2, 4, 8)
    _, loaded = saved(nn.Conv1d(4, 4, 1).eval(), path, x, options={"dtype": torch.int8, "calibration": [x]})
    bad = x.index_fill(0, torch.tensor(0), torch.nan)
    assert loaded(bad).isnan().all(2).all(1).tolist() == [True, False]
    torchweld.warmup(loaded, [x], strict=True)
    with pytest.raises(torchweld.StrictError):
        loaded(bad)


@pytest.mark.parametrize("where", ["avx2", "no instruction set"])
def test_format_1_still_gives_its_answers(format_1, where, monkeypatch):
    expected = safetensors.torch.load_file(format_1.with_name("model-v1-answers.safetensors"))
    monkeypatch.setattr(loading, "isa_or_warn", lambda: ISAS.get(where))
    loaded = torchweld.load(format_1)
    output = loaded(tokens(3, 14))
    torch.testing.assert_close(output["logits"], expected["logits"], atol=0.1, rtol=0)  # its head is in int8
    torch.testing.assert_close(output["best"].values, expected["best"], atol=0.3, rtol=0)
    assert (output["length"], loaded.calls, output["first"].data_ptr()) == (7, 2, output["logits"].data_ptr())
    report = torchweld.explain(loaded)
    assert report.isa == ("avx2" if where == "avx2" else "none")
    assert any(step.precision == "int8" for step in report.steps) == (where == "avx2")


def test_contiguous_of_a_slice_is_a_copy(path):
    _, loaded = saved(net(lambda m, x: (x.contiguous(), x + 1)), path, torch.randn(3, 4))
    dense, sliced = torch.randn(3, 4), torch.randn(3, 8)[:, :4]
    assert loaded(dense)[0] is dense
    copied, _ = loaded(sliced)
    assert copied.is_contiguous() and torch.equal(copied, sliced) and copied.data_ptr() != sliced.data_ptr()
    assert_only_kernels_ran(loaded)

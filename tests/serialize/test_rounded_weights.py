"""A file in lower precision holds the rounded weights alone, and gives the optimized model's bits."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, net
from tests.serialize.forging import forge, parts_of
from tests.serialize.models import Rounded, saved, tokens
from tests.support.precision import error
from torchweld._codegen.isa import ISAS
from torchweld._quant import rounding, scales
from torchweld._serialize import loading

pytestmark = pytest.mark.filterwarnings("ignore::torchweld.AccuracyWarning")
OPTIONS = {
    "bf16": {"dtype": torch.bfloat16},
    "int8": {"dtype": torch.int8},
    "int8, calibrated": {"dtype": torch.int8, "calibration": [tokens(8, 40)]},
    "int4": {"dtype": torch.int4},
    "int4, calibrated": {"dtype": torch.int4, "calibration": [tokens(8, 40)]},
    "int8 on oneDNN": {"dtype": torch.int8, "engine": "onednn"},
}


def large_weights(path):
    return {key for key, each in parts_of(path)[1].items() if each.dtype == torch.float32 and each.numel() > 2000}


def model():
    torch.manual_seed(0)
    return Rounded().eval()


@pytest.mark.parametrize("name", OPTIONS)
def test_the_same_bits_with_no_rounding_at_load(name, path, monkeypatch):
    fast, loaded = saved(model(), path, tokens(), options={"engine": "native"} | OPTIONS[name])
    expected = [fast(tokens(*shape)) for shape in ((2, 9), (1, 30))]
    for module, function in ((scales, "rounded_weight"), (scales, "input_steps"), (rounding, "searched")):
        monkeypatch.delattr(module, function)
    assert all(torch.equal(loaded(tokens(*shape)), each) for shape, each in zip(((2, 9), (1, 30)), expected))
    has_fp32_convolutions = name != "bf16" and "calibrated" not in name
    assert large_weights(path) == ({"conv.weight", "up.weight"} if has_fp32_convolutions else set())
    if "oneDNN" not in name:
        assert_only_kernels_ran(loaded)
    assert error(loaded.forward.in_aten((tokens(),), {})(), expected[0]) < 0.05
    if "calibrated" in name:
        assert torchweld.recipe_of(loaded) == torchweld.recipe_of(fast) == copy.deepcopy(torchweld.recipe_of(loaded))


@pytest.mark.parametrize("name", ["int4", "int8, calibrated"])
def test_a_tied_table_is_stored_once_and_a_loaded_model_is_saved_whole(name, path, tmp_path):
    fast, loaded = saved(model(), path, tokens(), options=OPTIONS[name] | {"engine": "native"})
    assert [tuple(each.shape) for each in parts_of(path)[1].values() if each.shape[:1] == (300,)] == [(300, 34)]
    torchweld.save(loaded, again := tmp_path / "again.weld")
    assert again.read_bytes() == path.read_bytes()
    assert error(fast(tokens()), model()(tokens())) < 0.2


@pytest.mark.parametrize("saver", ["avx2", "avx512_vnni"])
@pytest.mark.parametrize("opener", ["avx2", "avx512_vnni", None])
def test_it_opens_on_any_cpu(saver, opener, path, monkeypatch):
    monkeypatch.setattr(torchweld._api, "isa_or_warn", lambda: ISAS[saver])
    monkeypatch.setattr(loading, "isa_or_warn", lambda: ISAS.get(opener))
    fast, loaded = saved(model(), path, tokens(), options=OPTIONS["int8, calibrated"] | {"engine": "native"})
    exact = model()(tokens())
    assert error(loaded(tokens()), exact) < 1.6 * error(fast(tokens()), exact) < 0.1
    assert torch.equal(loaded(tokens()), fast(tokens())) == (saver == opener)


def test_a_weight_that_many_layers_round_otherwise_stays_as_it_is(path):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64), torch.randn(16, 64)
    shared = nn.Sequential(*[layer, nn.Tanh()] * 6).eval()
    fast, loaded = saved(shared, path, x, options={"dtype": torch.int8, "calibration": [x]})
    assert torch.equal(loaded(x), fast(x)) and large_weights(path) == {"0.weight"}
    assert not any(each.dtype == torch.int8 for each in parts_of(path)[1].values())


def test_a_table_stays_exact_while_any_layer_does(path):
    options = {"dtype": torch.int8, "calibration": [tokens()], "max_error": 0.0}
    _, loaded = saved(model(), path, tokens(), options=options)
    assert error(loaded(tokens()), model()(tokens())) < 1e-5


def test_a_table_whose_values_are_returned_stays_exact():
    words, layer = nn.Embedding(300, 72), nn.Linear(72, 8)
    both = net(lambda self, x: (self.layer(rows := self.words(x)), rows[..., 0] * 2), words=words, layer=layer)
    assert torch.equal(torchweld.optimize(both, dtype=torch.bfloat16)(tokens())[1], both(tokens())[1])


def test_graphs_share_what_calibration_has_them_round(monkeypatch):
    layers = net(lambda self, x, scale: self.layer(x) * scale, layer=nn.Linear(64, 64))
    fast = torchweld.optimize(layers, dtype=torch.int8, calibration=[(x := torch.randn(4, 64), 1)])
    fast(x, 1)
    monkeypatch.setattr(scales, "_absorbed", None)
    assert error(fast(x, 2), layers(x, 2)) < 0.05
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize("name", ["bf16", "int8, calibrated", "int4"])
def test_parts_that_do_not_fit_reach_no_kernel(name, path):
    saved(model(), path, tokens(), options=OPTIONS[name])
    document, tensors = parts_of(path)
    first, *_, last = (each for each in document["traces"][0]["nodes"] if each["op"].endswith("_weight"))
    last["args"][0] = document["traces"][0]["nodes"][document["traces"][0]["nodes"].index(first) + 2]["args"][0]
    forge(path, document, tensors)
    with pytest.raises(torchweld.ModelFileError, match="do not fit together"):
        torchweld.load(path)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_format_2_still_gives_its_answers(name, format_1):
    """These files must never be made again."""
    answers = safetensors.torch.load_file(format_1.with_name("model-v2-answers.safetensors"))
    loaded = torchweld.load(format_1.with_name(f"model-v2-{name}.weld"))
    assert error(loaded(tokens()), answers[name]) < 0.05
    assert error(loaded.forward.in_aten((tokens(),), {})(), answers[f"{name} in ATen"]) < 1e-5

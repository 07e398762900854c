"""Programs that prepare, calibrate, convert and tune."""

import warnings
from pathlib import Path

import intel_extension_for_pytorch as ipex
import pytest
import torch
from intel_extension_for_pytorch.quantization import WoqWeightDtype, autotune, convert, prepare
from torch import nn
from torch.ao import quantization as ao
from torch.utils.data import DataLoader, TensorDataset

import torchweld
from tests.ipex2.models import bert, check, classifier, precisions
from tests.support.precision import mlp, precisions_of

pytestmark = pytest.mark.filterwarnings("error:some of .* runs uncompiled")
WEIGHTS = ao.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric)
STATIC = {
    "default": ipex.quantization.default_static_qconfig,
    "mapping": ipex.quantization.default_static_qconfig_mapping,
    "smooth": ipex.quantization.get_smooth_quant_qconfig_mapping(alpha=0.8),
    "own": ao.QConfig(ao.HistogramObserver.with_args(reduce_range=False), WEIGHTS),
    "torch's": ao.get_default_qconfig_mapping("x86"),
}
DYNAMIC = {
    "default": ipex.quantization.default_dynamic_qconfig,
    "mapping": ipex.quantization.default_dynamic_qconfig_mapping,
    "torch's": ao.default_dynamic_qconfig,
}


@pytest.mark.parametrize("name", STATIC)
def test_static_quantization(name):
    original, data = classifier(), torch.rand(2, 3, 16, 16)
    prepared = prepare(original, STATIC[name], example_inputs=data, inplace=False)
    for batch in torch.rand(3, 8, 3, 16, 16):
        torch.testing.assert_close(prepared(batch), original(batch))
    with torch.no_grad():
        model = torch.jit.freeze(torch.jit.trace(convert(prepared), data))
    check(model, model(data), original(data), "int8")
    if name == "default":
        model.save("quantized.pt")
        loaded, larger = torch.jit.freeze(torch.jit.load("quantized.pt").eval()), torch.rand(1, 3, 18, 18)
        check(loaded, loaded(larger), original(larger), "int8")


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_quantization(name):
    original, data = bert(), torch.randint(100, (2, 12))
    with torch.no_grad():
        converted = convert(prepare(original, DYNAMIC[name], example_inputs=data))
        model = torch.jit.freeze(torch.jit.trace(converted, (data,), check_trace=False, strict=False))
        check(model, model(data)[0], original(data)[0], "int8")


@pytest.mark.parametrize("way", ["autocast", "torch.compile"])
@torch.no_grad()
def test_a_converted_model_keeps_its_precision(way):
    original, data = bert(), torch.randint(100, (8, 12))
    prepared = prepare(original, STATIC["mapping"], example_kwarg_inputs={"input_ids": data})
    prepared(input_ids=data)
    with torch.autocast("cpu", enabled=way == "autocast"):
        converted = convert(prepared)
        model = torch.jit.trace(converted, data) if way == "autocast" else torch.compile(converted, backend="ipex")
    check(model, model(data)[0], original(data)[0], "int8")


def test_in_place():
    model, data = mlp(), torch.randn(100, 16)
    expected = model(data)
    assert prepare(ipex.optimize(model, inplace=True), STATIC["default"], data, inplace=True) is model
    model(data)
    assert convert(model, inplace=True) is model
    check(model, model(data), expected, "int8")


@pytest.mark.parametrize("qconfig", [STATIC["default"], DYNAMIC["default"]], ids=["static", "dynamic"])
@torch.no_grad()
def test_a_summary_round_trips(qconfig):
    original, data = mlp(), torch.randn(100, 16)
    prepared = prepare(original, qconfig, example_inputs=data)
    prepared(data)
    prepared.save_qconf_summary(qconf_summary="first.json")
    fresh = prepare(original, qconfig, example_inputs=data)
    fresh.load_qconf_summary(qconf_summary="first.json")
    fresh(data * 9)
    fresh.save_qconf_summary("second.json")
    assert Path("first.json").read_text() == Path("second.json").read_text()
    model = convert(fresh)
    check(model, model(data), original(data), "int8")
    assert torch.equal(model(data), convert(prepared)(data))


def test_calls_after_a_summary_still_count_and_a_foreign_summary_is_refused():
    prepared = prepare(mlp(), STATIC["default"])
    with pytest.raises(ValueError, match="has not been called"):
        convert(prepared)
    for scale in (1, 5):
        prepared(torch.eye(16) * scale)
        prepared.save_qconf_summary("summary.json")
        assert torchweld.Recipe.load("summary.json")._layers["0"].high == (scale,) * 16
    with pytest.raises(torchweld.RecipeError, match="another model"):
        prepare(mlp(8), STATIC["default"]).load_qconf_summary("summary.json")
    Path("ipex.json").write_text('{" ": {"q_op_infos": {}}}')
    with pytest.raises(torchweld.RecipeError, match="IPEX itself wrote"):
        prepared.load_qconf_summary("ipex.json")
    with pytest.raises(TypeError, match="convert"):
        torch.jit.trace(prepared, torch.eye(16))


@pytest.mark.parametrize("qconfig", [STATIC["default"], DYNAMIC["default"]], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("choose", "wanted"),
    [
        (lambda mapping, own: mapping.set_global(own).set_module_name("2", None), "int8 fp32 int8"),
        (lambda mapping, own: mapping.set_global(own).set_module_name_regex("[04]", None), "fp32 int8 fp32"),
        (lambda mapping, own: mapping.set_object_type(nn.Linear, own).set_module_name("4", None), "int8 int8 fp32"),
    ],
)
def test_a_mapping_keeps_layers_in_fp32(qconfig, choose, wanted):
    data = torch.randn(100, 16)
    prepared = prepare(mlp(), choose(ao.QConfigMapping(), qconfig), data)
    prepared(data)
    (model := convert(prepared))(data)
    assert precisions_of(model) == wanted.split()


def test_configurations_that_would_change_the_answer_are_refused():
    for dtype, instead in ((WoqWeightDtype.NF4, "INT4"), (WoqWeightDtype.FP8, "INT8")):
        with pytest.raises(NotImplementedError, match=f"{dtype.name} .* use {instead}"):
            ipex.quantization.get_weight_only_quant_qconfig_mapping(weight_dtype=dtype)
    mixed = ao.QConfigMapping().set_global(STATIC["default"]).set_module_name("0", DYNAMIC["default"])
    for config, text in ((ao.default_qat_qconfig, "aware"), (ao.float16_dynamic_qconfig, "float16"), (mixed, "mix")):
        with pytest.raises(NotImplementedError, match=text):
            prepare(mlp(), config)


def test_the_enums_have_ipexs_numbers():
    names = ipex.quantization
    assert (names.WoqWeightDtype.INT8, names.WoqWeightDtype.FP8, names.WoqLowpMode.NONE) == (1, 4, 0)
    assert (names.WoqLowpMode.INT8, names.WoqWeightQScheme.SYMMETRIC, names.WoqActQuantMode.NONE) == (3, 2, -1)
    assert (names.WoqActQuantMode.PER_BATCH_IC_BLOCK, names.WoqActQuantMode.PER_BATCH_IC_BLOCK_SYM) == (3, 7)


def _with_a_sensitive_layer():
    model, data = mlp(), torch.randn(256, 16)
    with torch.no_grad():
        model[2].weight[:2] = model[2].weight[0] * 60
        model[2].bias[:2] = 100
        model[4].weight[:, 1] = -model[4].weight[:, 0]
        labels = model(data)
    return model, DataLoader(TensorDataset(data, labels), batch_size=64)


def _accuracy(loader):
    return lambda model: 1 - max(((model(x) - y).norm() / y.norm()).item() for x, y in loader)


@pytest.mark.parametrize("criterion", [{"relative": 0.008}, {"absolute": 0.008}])
def test_autotune_meets_the_criterion(criterion):
    original, loader = _with_a_sensitive_layer()
    with warnings.catch_warnings(action="ignore", category=torchweld.AccuracyWarning):
        assert _accuracy(loader)(convert(autotune(original, loader))) < 0.992
    tuned = autotune(original, loader, eval_func=_accuracy(loader), sampling_sizes=[200], accuracy_criterion=criterion)
    tuned.save_qconf_summary(qconf_summary="tuned.json")
    model = torch.jit.freeze(torch.jit.trace(convert(tuned), next(iter(loader))[0]))
    assert _accuracy(loader)(model) >= 0.992 and precisions(model) == {"int8", "fp32"}


@pytest.mark.parametrize(("options", "text"), [({}, "quantized, so"), ({"tuning_time": 1e-9}, "within tuning_time")])
def test_autotune_says_when_it_cannot(options, text):
    original, loader = _with_a_sensitive_layer()
    with pytest.warns(torchweld.AccuracyWarning, match=f"could not meet .* {text}"):
        tuned = autotune(original, loader, None, _accuracy(loader), accuracy_criterion={"absolute": 1e-5}, **options)
    assert _accuracy(loader)(model := convert(tuned)) > 1 - 1e-5 and precisions(model) == {"fp32"}


def test_autotune_takes_a_function_that_calibrates_and_types_to_leave():
    original, data = classifier(), torch.rand(8, 3, 16, 16)
    exact = {"linear": {"weight": {"dtype": ["fp32"]}, "activation": {"dtype": ["fp32"]}}}
    (model := convert(autotune(original, None, calib_func=lambda each: each(data), op_type_dict=exact)))(data)
    assert precisions_of(model) == [*["int8"] * 4, "fp32"]


def test_autotune_holds_a_dynamic_configuration_to_the_criterion_too():
    original, loader = _with_a_sensitive_layer()
    prepared = prepare(original, DYNAMIC["default"])
    with warnings.catch_warnings(action="ignore", category=torchweld.AccuracyWarning):
        assert _accuracy(loader)(convert(prepared)) < 0.99
    model = convert(autotune(prepared, loader, eval_func=_accuracy(loader)))
    assert _accuracy(loader)(model) >= 0.99 and precisions(model) == {"int8", "fp32"}


@torch.no_grad()
def test_quantization_is_never_dropped_in_silence():
    original, data = mlp(), torch.randn(20, 16)
    converted = convert(prepare(original.train(), DYNAMIC["default"]))
    again = ipex.optimize(converted)
    check(again, again(data), original(data), "int8")
    with pytest.warns(RuntimeWarning, match="'0' was quantized by itself"):
        ipex.optimize(nn.Sequential(converted))
    with pytest.warns(RuntimeWarning, match="is not quantized .it is in train mode"):
        converted.train()(data)

"""int8 on the device, and its configure file."""

import copy
import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, Net, assert_agrees, calibrated, kinds
from torchweld import RecipeError

FORMS = {"eager": lambda model, x: model, "script": lambda model, x: torch.jit.script(model), "trace": torch.jit.trace}
forms = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "configure.json"


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6).to(DEVICE)


def on_device(*layers):
    return nn.Sequential(*layers).eval().to(DEVICE)


def convolutions(count):
    return on_device(*(nn.Conv2d(4, 4, 1) for _ in range(count)))


def run(model, x, conf):
    with ipex.AutoMixPrecision(conf):
        return model(x)


def edit(path, **fields):
    entries = json.loads(path.read_text())
    entries[0].update(fields)
    path.write_text(json.dumps(entries))


def column(path, field):
    return [entry[field] for entry in json.loads(path.read_text())]


torch.manual_seed(0)
LAYERS = [
    (nn.Conv2d(4, 4, 3), "Convolution"),
    (nn.Conv2d(4, 4, 3, groups=4, bias=False), "Convolution"),
    (nn.Linear(6, 5), "Linear"),
    (ipex.LinearFuseRelu(6, 5), "LinearFuseEltwise"),
    (nn.BatchNorm2d(4), "BatchNorm"),
    (nn.ReLU(), "Relu"),
    (nn.MaxPool2d(2), "MaxPooling"),
    (nn.AvgPool2d(2), "AvgPool2d"),
    (nn.AdaptiveAvgPool2d(1), "AdaptiveAvgPool2d"),
    (nn.AdaptiveAvgPool2d(3), "AdaptiveAvgPool2d"),
    (nn.AdaptiveAvgPool2d(4), "AdaptiveAvgPool2d"),
]


@forms
@pytest.mark.parametrize(("layer", "name"), LAYERS, ids=[name for _, name in LAYERS])
def test_each_operator_gives_int8(layer, name, form, x, path):
    model = on_device(layer)
    module, expected = FORMS[form](model, x), model(x)
    result = run(module, x, calibrated(module, [x], path))
    assert ipex.is_int8_dil_tensor(result)
    assert_agrees(result, expected, 0.1, scaled=False)
    assert json.loads(path.read_text()) == [
        {
            **{"id": 0, "name": name, "algorithm": "min_max", "weight_granularity": "per_channel", "quantized": True},
            **{"inputs_uint8_used": [False], "outputs_uint8_used": [False]},
            "inputs_scale": [pytest.approx(127.5 / x.abs().max().item(), rel=1e-4)],
            "outputs_scale": [pytest.approx(127.5 / expected.abs().max().item(), rel=1e-4)],
        }
    ]


def residual(x, a, b, linear):
    y = a(x).relu_()
    return linear(b(y).add_(y).relu_().flatten(1))


@forms
def test_a_new_batch_size_disturbs_nothing(form, x, path):
    model = Net(residual, nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 1), nn.Linear(64, 3)).eval().to(DEVICE)
    module = FORMS[form](model, x)
    conf = calibrated(module, [x[:1], x], path)
    eager = ["Convolution", "Relu_", "Convolution", "Relu_", "Linear"]
    assert column(path, "name") == (
        eager if form == "eager" else ["Convolution_Relu", "Convolution_Sum_Relu", "Linear"]
    )
    batches = [x, x[1:], torch.cat([x, x])]
    with ipex.AutoMixPrecision(conf):
        results = [module(batch) for batch in batches]
    for result, batch in zip(results, batches):
        assert ipex.is_int8_dil_tensor(result)
        assert_agrees(result, model(batch), 0.1, scaled=False)


def test_scripted_modules_among_eager_ones_take_their_places(x, path):
    inner = torch.jit.script(on_device(nn.Conv2d(4, 4, 1), nn.ReLU()))
    model = on_device(nn.Conv2d(4, 4, 1), inner, nn.MaxPool2d(2), inner)
    conf = calibrated(model, [x, x[:1]], path)
    assert column(path, "name") == ["Convolution", "Convolution_Relu", "MaxPooling", "Convolution_Relu"]
    assert_agrees(run(model, x, conf), model(x), 0.1)


def test_graph_for_is_not_a_batch(x, path):
    module, conf = torch.jit.script(convolutions(1)), ipex.AmpConf(torch.int8)
    with ipex.AutoMixPrecision(conf, "calibration"):
        assert "aten::conv2d" in kinds(module, x)
        module(x)
    conf.save(path)
    assert column(path, "id") == [0]


@forms
def test_edits_survive_a_new_calibration(form, x, path):
    model = convolutions(1)
    module = FORMS[form](model, x)
    calibrated(module, [x], path)
    edit(path, quantized=False, algorithm="moving_averager_min_max")
    result = run(module, x, calibrated(module, [x, x * 11], path, start=path))
    assert (column(path, "quantized"), column(path, "algorithm")) == ([False], ["moving_averager_min_max"])
    assert column(path, "inputs_scale") == [[pytest.approx(127.5 / 1.1 / x.abs().max().item(), rel=1e-4)]]
    assert ipex.is_fp32_dil_tensor(result)
    assert_agrees(result, model(x))


def identity():
    layer = nn.Conv2d(4, 4, 1, groups=4, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def mark_unsigned(path, scale):
    marks = {"inputs_uint8_used": [True], "outputs_uint8_used": [True], "inputs_scale": [scale]}
    path.write_text(json.dumps([entry | marks | {"outputs_scale": [scale]} for entry in json.loads(path.read_text())]))
    return ipex.AmpConf(torch.int8, path)


@forms
@pytest.mark.parametrize("tail", [(), (nn.MaxPool2d(1), identity())], ids=["alone", "into a convolution"])
def test_a_scale_marked_uint8_gives_all_256_levels(form, tail, path):
    x = (torch.arange(-32.0, 256) / 64).view(2, 4, 6, 6).to(DEVICE)
    module = FORMS[form](on_device(nn.ReLU(), *tail), x)
    calibrated(module, [x], path)
    result = run(module, x, mark_unsigned(path, 64.0))
    assert ipex.is_int8_dil_tensor(result)
    assert_agrees(result, x.relu(), 0)


@forms
def test_negative_values_under_a_scale_marked_uint8_are_not_clipped(form, x, path):
    module = FORMS[form](on_device(identity()), x)
    calibrated(module, [x], path)
    conf = mark_unsigned(path, 250 / x.abs().max().item())
    for batch in (x.abs(), x, x.abs()):
        assert_agrees(run(module, batch, conf), batch, 1 / 120)


@forms
def test_nan_goes_on_in_fp32(form, x, path):
    module = FORMS[form](convolutions(2), x)
    conf = calibrated(module, [x], path)
    x[0, 0, 0, 0] = torch.nan
    assert run(module, x, conf).isnan().sum() == 4


def test_saving_nothing_leaves_the_file(path):
    path.write_text("mine")
    with pytest.raises(ValueError, match="saw no operator"):
        ipex.AmpConf(torch.int8).save(path)
    assert path.read_text() == "mine"


def test_int8_without_scales_says_so(x):
    with pytest.raises(ValueError, match="calibrate first"):
        run(convolutions(1), x, ipex.AmpConf(torch.int8))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_loads_as_people_save_it(encoding, x, path):
    model = convolutions(2)
    expected = run(model, x, calibrated(model, [x], path))
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert_agrees(run(model, x, ipex.AmpConf(torch.int8, path)), expected, 0)


def test_a_broken_file_names_the_entry(x, path):
    calibrated(convolutions(2), [x], path)
    whole = path.read_text()
    edit(path, quantized="false")
    with pytest.raises(RecipeError, match=r"configure\.json.*entry 0 has quantized"):
        ipex.AmpConf(torch.int8, path)
    path.write_text(whole[:-60])
    with pytest.raises(RecipeError, match=r"configure\.json.*entry 1"):
        ipex.AmpConf(torch.int8, path)


@forms
@pytest.mark.parametrize("mode", ["inference", "calibration"])
@pytest.mark.parametrize(("other", "entry"), [("fewer", 1), ("more", 2), ("different", 1)])
def test_a_file_for_another_model_names_the_entry(other, entry, mode, form, x, path):
    conf = calibrated(convolutions(2), [x], path)
    different = on_device(nn.Conv2d(4, 4, 1), nn.MaxPool2d(2))
    module = FORMS[form]({"fewer": convolutions(1), "more": convolutions(4), "different": different}[other], x)
    with pytest.raises(RecipeError, match=rf"configure\.json.*entry {entry}"), ipex.AutoMixPrecision(conf, mode):
        module(x)
    assert ipex.get_auto_mix_precision() is None


# Each has one more operator than its file, which is made from the first.
LONGER = {
    "a chain": (lambda x, a, b: a(x), lambda x, a, b: b(a(x))),
    "a chain through fp32": (lambda x, a, b: a(x), lambda x, a, b: b(a(x).sin())),
    "branches": (lambda x, a, b: a(x), lambda x, a, b: [layer(x) for layer in (a, b)]),
    "one layer twice": (lambda x, a, b: a(x), lambda x, a, b: a(a(x))),
    "scripted": (lambda x, a, b: ipex.jit.script(a)(x), lambda x, a, b: [ipex.jit.script(m)(x) for m in (a, b)]),
    "functional": (lambda x, a, b: a(x), lambda x, a, b: [F.conv2d(x, layer.weight) for layer in (a, b)]),
    "no weights": (lambda x, a, b: x.relu(), lambda x, a, b: x.relu() - (-x).relu()),
    "a shared start": (lambda x, a, b: [a(x), a(x)], lambda x, a, b: [a(x), a(x), a(x), b(x)]),
}


@pytest.mark.parametrize("case", LONGER)
def test_a_file_with_too_few_entries_for_a_function_says_so(case, x, path):
    short, long = (functools.partial(each, a=a, b=b) for a, b in [convolutions(2)] for each in LONGER[case])
    conf = calibrated(short, [x], path)
    with pytest.raises(RecipeError, match=r"configure\.json.*no entry"):
        run(long, x, conf)


@pytest.mark.parametrize("case", LONGER)
def test_a_function_takes_many_batches_in_one_block(case, x, path):
    a, b = convolutions(2)
    function = functools.partial(LONGER[case][1], a=a, b=b)
    conf = calibrated(function, [x], path)
    with ipex.AutoMixPrecision(conf):
        results = [function(x)[0].cpu() for _ in range(2 if case == "scripted" else 12)]
    assert all(torch.equal(result, results[0]) for result in results)


def test_one_block_serves_a_models_copy_its_new_weights_and_its_own_result(x, path):
    model = convolutions(2)
    conf = calibrated(model, [x], path)
    with ipex.AutoMixPrecision(conf):
        first, twin = model(x), copy.deepcopy(model)
        assert_agrees(twin(x), first, 0)
        twin[0].weight.data = twin[0].weight * 0.5
        assert ipex.is_int8_dil_tensor(twin(twin(x)))

"""Scripted and traced modules on the device."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, Net, assert_agrees, calibrated, kinds
from torchweld.ipex._torch_jit import route_torch_jit


def shuffle(x):
    batch, channels, height, width = x.size()
    return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous().view(batch, -1, height, width)


def doubled(x):
    return torch.add(x, x)


def convolutions(axes, function, count=1, norm=False):
    layers = [getattr(nn, f"Conv{axes}d")(4, 4, 3, padding=1) for _ in range(count)]
    return Net(function, *layers, *[getattr(nn, f"BatchNorm{axes}d")(4)] * norm), (2, 4, *[6] * axes)


def cases():
    for n in (2, 3):
        yield f"ipex::conv{n}d_relu", *convolutions(n, lambda x, a, norm: norm(a(x)).relu_(), norm=True)
        yield f"ipex::conv{n}d_sum", *convolutions(n, lambda x, a, b: a(x) + b(x), 2)
        yield f"ipex::conv{n}d_sum_relu", *convolutions(n, lambda x, a, norm: norm(a(x)).add_(x).relu(), norm=True)
    for kind, function in [
        ("relu", lambda y: F.relu(y)),
        ("swish", lambda y: y * torch.sigmoid(y)),
        ("swish", lambda y: y.mul_(torch.sigmoid(y))),
        ("sigmoid", torch.sigmoid),
        ("sigmoid", lambda y: doubled(y.sigmoid_())),
        ("clamp", F.hardtanh_),
        ("clamp", lambda y: doubled(F.hardtanh(y))),
        ("elu", F.elu),
        ("elu", F.elu_),
    ]:
        yield f"ipex::conv2d_{kind}", *convolutions(2, lambda x, a, function=function: function(a(x)))
    yield "ipex::conv2d_relu", *convolutions(2, lambda x, a, b: torch.add(a(x).relu_(), b(x)), 2)
    yield "aten::conv2d", *convolutions(2, lambda x, a, norm: norm(a(x)), norm=True)
    for bias, shape in ((True, (5, 8)), (False, (2, 5, 8))):
        yield "ipex::linear_relu", Net(lambda x, a: a(x).relu_(), nn.Linear(8, 6, bias)), shape
        yield "ipex::linear_gelu", Net(lambda x, a: F.gelu(a(x)), nn.Linear(8, 6, bias)), shape
    yield "ipex::linear_relu", ipex.LinearFuseRelu(8, 6), (5, 8)
    yield "ipex::shuffle_2d", Net(shuffle), (2, 4, 6, 6)
    yield "ipex::shuffle_2d", *convolutions(2, lambda x, a: shuffle(a(x)))


torch.manual_seed(0)
CASES = list(cases())


@pytest.mark.parametrize(("kind", "model", "shape"), CASES, ids=[case[0] for case in CASES])
@torch.no_grad()
def test_each_kind_runs_in_each_precision(kind, model, shape, tmp_path):
    model, x = copy.deepcopy(model).eval().to(DEVICE), torch.randn(shape).to(DEVICE)
    scripted, expected = torch.jit.script(copy.deepcopy(model)), model(x)
    confs = {ipex.AmpConf(None): 1e-5, ipex.AmpConf(torch.bfloat16): 0.04}
    if list(model.parameters()):
        confs[calibrated(scripted, [x], tmp_path / "configure.json")] = 0.1
    for conf, bound in confs.items():
        with ipex.AutoMixPrecision(conf):
            steps = kinds(scripted, x)
            assert kind in steps and "aten::batch_norm" not in steps and "prim::PythonOp" not in steps
            result = scripted(x)
        assert ipex.is_bf16_dil_tensor(result) == (conf.dtype == torch.bfloat16)
        assert_agrees(result, expected, bound, scaled=False)


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval().to(DEVICE)


@pytest.fixture
def x():
    return torch.randn(2, 4, 6, 6).to(DEVICE)


def test_jit_opt_is_read_when_a_module_is_traced(model, x):
    fused = torch.jit.trace(model, x)
    ipex.disable_jit_opt()
    unfused = torch.jit.trace(model, x)
    assert "ipex::conv2d_relu" in kinds(fused, x)
    ipex.enable_jit_opt()
    assert kinds(unfused, x)[:3] == ["aten::conv2d", "aten::batch_norm", "aten::relu"]
    assert_agrees(unfused(x), fused(x))


def test_a_norm_after_a_reshape_is_a_step_of_its_own(x):
    model = Net(lambda x, a, norm: norm(a(x).reshape(2, 8, 2, 4)), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(8))
    assert {"aten::conv2d", "aten::batch_norm"} <= set(kinds(torch.jit.script(model.eval().to(DEVICE)), x))


def test_train_mode_fuses_only_where_no_layer_tells_it_from_eval(model, x):
    assert "ipex::conv2d_relu" in kinds(torch.jit.script(nn.Sequential(model[0], model[2]).train()), x)
    assert kinds(torch.jit.script(model.train()), x) == ["prim::PythonOp"]


def branching(x, a, b):
    return a(x).relu() if x.sum() > 0 else b(x).relu()


@torch.no_grad()
def test_control_flow_on_values_is_kept(x, tmp_path):
    model = Net(branching, nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).eval().to(DEVICE)
    scripted = torch.jit.script(model)
    for conf, bound in ((ipex.AmpConf(None), 1e-5), (calibrated(scripted, [x, -x], tmp_path / "c.json"), 0.1)):
        for batch in (x, -x):
            with ipex.AutoMixPrecision(conf):
                result = scripted(batch)
            assert_agrees(result, model(batch), bound)
    assert "ipex::conv2d_relu" in kinds(scripted, x)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_reach_the_original_parameters(model, x, training):
    model.train(training)
    leaves = [x.requires_grad_(), *model.parameters()]
    found = torch.autograd.grad(torch.jit.trace(model, x)(x).square().sum(), leaves)
    for pair in zip(found, torch.autograd.grad(model(x).square().sum(), leaves)):
        assert_agrees(*pair)


def test_functions_are_scripted_and_traced(x):
    def function(a, b):
        return (a + b).relu()

    for compiled in (ipex.jit.script(function), torch.jit.trace(function, (x, -2 * x))):
        assert_agrees(compiled(x, x * x), function(x, x * x))
        assert kinds(compiled, x, -x) == ["ipex::add_relu"]


@torch.no_grad()
def test_copies_parts_and_parents_follow_the_mode(model, x):
    scripted, expected = torch.jit.script(model), model(x)
    with ipex.AutoMixPrecision(ipex.AmpConf(torch.bfloat16)):
        assert ipex.is_bf16_dil_tensor(scripted(x))
    assert_agrees(scripted[0](x), model[0](x))
    parent = torch.jit.script(nn.Sequential(scripted).eval())
    for twin in (copy.deepcopy(scripted), pickle.loads(pickle.dumps(scripted)), parent):
        assert_agrees(twin(x), expected)
        assert "ipex::conv2d_relu" in kinds(twin, x)


def test_a_torch_without_torchscript_takes_device_modules_only(model, x, monkeypatch):
    monkeypatch.delattr(torch.jit, "script")
    monkeypatch.delattr(torch.jit, "trace")
    monkeypatch.setattr(nn.Module, "to", nn.Module.to)
    route_torch_jit()
    assert_agrees(torch.jit.script(model)(x), torch.jit.trace(model, x)(x))
    with pytest.raises(RuntimeError, match=r"no torch\.jit\.script.*a module on dpcpp"):
        torch.jit.script(nn.Linear(2, 2))

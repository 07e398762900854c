"""The switches, the queries, automatic bf16, the fused layer and `optimize`."""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchweld
import torchweld.ipex as ipex
from tests.ipex.helpers import DEVICE, Net, assert_agrees, through_convolution

BF16 = torch.bfloat16


def test_the_old_module_names_import():
    assert importlib.import_module("intel_pytorch_extension") is ipex
    assert importlib.import_module("_torch_ipex") is ipex.core


@pytest.mark.parametrize(("name", "at_start"), [("auto_dnnl", True), ("jit_opt", True), ("mix_bf16_fp32", False)])
def test_switches(name, at_start):
    get = getattr(ipex.core, f"get_{name}")
    assert get() is at_start
    for verb, state in (("disable", False), ("enable", True)):
        getattr(ipex, f"{verb}_{name}")()
        assert get() is state


def test_queries_describe_the_stored_buffer():
    x = torch.randn(4, 16)
    assert not ipex.is_dil_tensor(x) and ipex.get_dil_tensor_sizes(x) == ipex.get_dil_tensor_strides(x) == []
    base = x.to(DEVICE).clone()
    view = base.view(1, 4, 4, 4)
    described = [(ipex.get_dil_tensor_sizes(t), ipex.get_dil_tensor_strides(t)) for t in (view * view, view, base)]
    assert described == [([1, 4, 4, 4], [64, 16, 4, 1]), *[([4, 16], [16, 1])] * 2]
    assert ipex.is_fp32_dil_tensor(view) and not ipex.is_bf16_dil_tensor(view) and not ipex.is_int8_dil_tensor(view)
    assert ipex.is_bf16_dil_tensor(base.bfloat16().relu())
    ipex.disable_auto_dnnl()
    assert not ipex.is_dil_tensor(base.clone()) and not ipex.is_dil_tensor(base + base)


torch.manual_seed(0)
PRODUCTS = [
    *(nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 4, 3), nn.Conv3d(2, 4, 3), nn.Linear(6, 5), nn.Linear(6, 1, False)),
    ipex.LinearFuseRelu(6, 5),
    Net(lambda x, linear: linear(x).relu_(), nn.Linear(6, 5)),
    Net(lambda x: x[0, 0] @ x[1, 0]),
    Net(lambda x: x[0] @ x[1]),
    Net(lambda x: torch.addbmm(x[0, 0], x[0], x[1], alpha=0.2)),
    Net(lambda x: torch.baddbmm(x[0], x[0], x[1], beta=0.5)),
]
OTHERS = [
    *(nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval(), nn.LayerNorm(6), nn.Softmax(1), nn.LogSoftmax(1)),
    *(nn.ReLU(), nn.GELU(), nn.Sigmoid(), nn.Tanh()),
    *(nn.MaxPool2d(2), nn.MaxPool3d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(3)),
    Net(lambda x: x + x * 0.5),
    Net(lambda x: torch.cat([x, x], 1)),
]


@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("layer", PRODUCTS + OTHERS, ids=lambda layer: type(layer).__name__)
def test_automatic_bf16_rounds_results_only(layer, mode):
    rounds = mode == "inference" or layer in PRODUCTS
    layer, x = copy.deepcopy(layer), torch.rand(2, 4, 6, 6, requires_grad=True)
    twin, leaf = copy.deepcopy(layer).to(DEVICE), x.detach().to(DEVICE).requires_grad_()
    expected = layer(x)
    with ipex.AutoMixPrecision(ipex.AmpConf(BF16), mode):
        result = twin(leaf)
        assert ipex.is_bf16_dil_tensor(result) == rounds
        result.square().sum().backward()
    expected.square().sum().backward()
    assert_agrees(result, expected, 0.02 if rounds else 1e-6)
    for mine, original in zip((leaf, *twin.parameters()), (x, *layer.parameters())):
        assert torch.equal(mine.cpu(), original)
        assert not ipex.is_bf16_dil_tensor(mine) and not ipex.is_bf16_dil_tensor(mine.grad)
        assert_agrees(mine.grad, original.grad, 0.04)


@pytest.mark.parametrize("layer", OTHERS, ids=lambda layer: type(layer).__name__)
def test_in_training_bf16_inputs_give_bf16(layer):
    with ipex.AutoMixPrecision(ipex.AmpConf(BF16), "training"):
        x = through_convolution(torch.rand(2, 4, 6, 6).to(DEVICE))
        result = copy.deepcopy(layer).to(DEVICE)(x)
    assert ipex.is_bf16_dil_tensor(result)
    assert_agrees(result, copy.deepcopy(layer)(x.cpu()), 0.02)


@pytest.mark.parametrize("target", [lambda x: x * 2 + 1, nn.AvgPool2d(2).eval()], ids=["function", "frozen module"])
def test_in_training_scripted_code_keeps_fp32_digits(target):
    steps = torch.arange(1001.0, 1009).view(1, 2, 2, 2)
    with ipex.AutoMixPrecision(ipex.AmpConf(BF16), "training"):
        assert_agrees(ipex.jit.script(target)(steps.to(DEVICE)), target(steps), 0)


def test_in_training_an_fp32_operand_keeps_its_digits():
    steps = torch.arange(1001.0, 1009).view(1, 2, 2, 2)
    with ipex.AutoMixPrecision(ipex.AmpConf(BF16), "training"):
        ones = through_convolution(torch.ones_like(steps).to(DEVICE))
        assert_agrees(ones + steps.to(DEVICE), steps + 1, 0)
        assert_agrees(torch.cat([ones, steps.to(DEVICE)])[1:], steps, 0)
        assert ipex.is_bf16_dil_tensor(ones.clone().add_(ones))
        assert_agrees(ones.clone().add_(steps.to(DEVICE)), steps + 1, 0)
        assert_agrees(ones.clone().mul_(steps.to(DEVICE)), steps, 0)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_training_keeps_steps_that_bf16_would_lose(kind):
    ipex.enable_auto_optimization(BF16, train=True)
    layer = nn.Linear(4, 4).to(DEVICE)
    twin = nn.Parameter(layer.weight.detach().cpu())
    layer(torch.randn(3, 4).to(DEVICE)).sum().backward()
    twin.grad = layer.weight.grad.cpu()
    for weight in (layer.weight, twin):
        kind([weight], lr=1e-4, weight_decay=0.1).step()
    assert_agrees(layer.weight, twin, 1e-7)


def test_in_place_arithmetic_is_fp32_on_the_callers_tensors_and_after_the_block():
    x = torch.randn(3, 4)
    own = x.to(DEVICE)
    with ipex.AutoMixPrecision(ipex.AmpConf(BF16)):
        result = own.add_(1e-4) * 2
    assert_agrees(own, x + 1e-4, 0)
    expected = result.cpu() + 1e-4
    assert_agrees(result.add_(1e-4), expected, 0)


def test_modes_nest_restore_and_decorate():
    def mode():
        return ipex.get_auto_mix_precision(), ipex.get_train()

    training = ipex.AutoMixPrecision(ipex.AmpConf(), running_mode="training")
    assert training(mode)() == (BF16, True)
    with training:
        with pytest.raises(KeyError), ipex.enable_auto_mix_precision(ipex.AmpConf(None), "inference"):
            assert mode() == (None, False)
            raise KeyError
        with training:
            assert ipex.get_mix_bf16_fp32()
        assert mode() == (BF16, True)
    assert mode() == (None, False)
    ipex.AutoMixPrecision(ipex.AmpConf()).__enter__()
    assert mode() == (BF16, False)
    ipex.enable_auto_mixed_precision(dtype=None)
    assert mode() == (None, False)
    ipex.disable_auto_dnnl()
    ipex.enable_auto_optimization(mixed_dtype=BF16, train=True)
    assert mode() == (BF16, True) and ipex.get_auto_dnnl()
    ipex.set_execution_mode(train=False)
    assert mode() == (BF16, False)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (BF16, 0.02)])
@pytest.mark.parametrize(("shape", "bias"), [((6,), True), ((3, 6), False), ((2, 3, 6), True)])
def test_the_fused_layer_is_linear_then_relu(dtype, bound, shape, bias):
    linear, fused = nn.Linear(6, 5, bias).to(dtype), ipex.LinearRelu(6, 5, bias).to(DEVICE, dtype)
    fused.load_state_dict(linear.state_dict())
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    result, expected = fused(x.to(DEVICE)), F.relu(linear(x))
    assert_agrees(result, expected, bound)
    found = torch.autograd.grad(result.sum(), [x, *fused.parameters()])
    for gradient, wanted in zip(found, torch.autograd.grad(expected.sum(), [x, *linear.parameters()])):
        assert_agrees(gradient.to(DEVICE), wanted, bound)


@pytest.mark.parametrize(("dtype", "inplace", "bound"), [(None, False, 1e-5), (BF16, True, 0.04)])
@torch.no_grad()
def test_optimize_compiles_a_cpu_model(dtype, inplace, bound):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval(), torch.randn(2, 3, 6, 6)
    expected = model(x)
    fast = ipex.optimize(model, dtype=dtype, inplace=inplace, conv_bn_folding=True, sample_input=x)
    assert (fast is model) == inplace
    torch.testing.assert_close(fast(x), expected, rtol=0, atol=bound)
    assert ("bf16" if dtype else "fp32") in {step.precision[:4] for step in torchweld.explain(fast).steps}


@pytest.mark.parametrize("dtype", [None, BF16])
def test_optimize_returns_an_optimizer_that_trains_the_result(dtype):
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    fast, optimizer = ipex.optimize(model, dtype, torch.optim.SGD(model.parameters(), lr=0.1))
    with torch.autocast("cpu", enabled=dtype is not None):
        loss = fast(x).square().mean()
    loss.backward()
    optimizer.step()
    assert fast(x).square().mean() < loss


def test_the_auto_optimization_is_auto_dnnl():
    assert ipex._get_auto_optimization() is True
    ipex.disable_auto_dnnl()
    assert ipex._get_auto_optimization() is False


def test_parameters_on_the_device_are_known_by_their_memory():
    on_cpu, norm = nn.BatchNorm1d(3), nn.BatchNorm1d(3).to(DEVICE, BF16)
    parameters = [
        norm.weight,
        norm.bias.data,
        copy.deepcopy(norm).weight,
        (made := nn.Linear(2, 2, device=DEVICE)).bias,
    ]
    others = [on_cpu.weight, on_cpu.weight.to(DEVICE), norm.running_mean, norm.weight * 1, norm.weight.data.clone()]
    assert all(map(ipex.core.is_parameter_tensor, [*parameters, made.weight.detach()]))
    assert not any(map(ipex.core.is_parameter_tensor, others))


@pytest.mark.parametrize("spelling", [ipex.DEVICE, "dpcpp:0", torch.device("dpcpp"), torch.device("dpcpp", 0)])
def test_a_tensors_device_equals_the_one_it_was_moved_to(spelling):
    found = torch.ones(1).to(spelling).device
    assert found == spelling == found and (found != spelling) is False and found in {torch.device(spelling)}
    assert (
        found != torch.device("cpu") != torch.device("cpu", 0) and found != "cpu" and found != torch.device("dpcpp:1")
    )

"""Each pass fires where it should, declines where it must, and `compare` holds both to eager's answer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from tests.support.modules import Function, compare
from tests.support.tensors import values
from torchweld._backends.planner import Planner
from torchweld._ir import compute, movement
from torchweld._ir.compute import SUM
from torchweld._ir.graph import Level, level_of
from torchweld._passes import pipeline

IMAGE, TOKENS = values(2, 16, 6, 7), values(2, 5, 16)


@pytest.fixture
def fused(monkeypatch):
    """Compares with eager, and gives the fused graph's nodes that compute at each call."""
    graphs, fuse = [], pipeline.fuse
    monkeypatch.setattr(pipeline, "fuse", lambda *args: graphs.append(fuse(*args)) or graphs[-1])

    def nodes(model, *inputs, **options):
        compare(model, *inputs, **options)
        called = [n for n in graphs[-1].nodes if n.op == "call_function"]
        return [node for node in called if level_of(node) is Level.RUNTIME and node.target not in movement.VIEWS]

    return nodes


def names(nodes):
    return " ".join(node.target.__name__ for node in nodes)


def conv(**options):
    return nn.Conv2d(16, 16, 3, **options)


def batch_norm(kind=nn.BatchNorm2d, channels=16):
    norm = kind(channels)
    for seed, tensor in enumerate((norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var)):
        tensor.copy_(values(channels, seed=seed).abs() + 0.2)
    return norm


def test_work_on_weights_alone_is_folded(fused):
    model = Function(lambda m, x: x @ (m.weight.exp().cumsum(0) + torch.eye(16)), weight=values(16, 16))
    assert names(fused(model, TOKENS)) == "linear"


def test_work_on_sizes_alone_is_done_once_for_each_shape(fused):
    function = lambda x: x + torch.arange(x.shape[1]).cumsum(0)[:, None]  # noqa: E731
    assert names(fused(function, TOKENS, then=[(values(1, 9, 16),)])) == "map_reduce"


def test_random_numbers_are_neither_folded_nor_shared(fused):
    nodes = fused(lambda x: x + (torch.rand(9) != torch.rand(9)).all(), TOKENS, native=False)
    assert names(nodes).count("rand") == 2


def test_weight_norm_is_folded(fused):
    assert names(fused(weight_norm(conv()), IMAGE)) == "conv"


@pytest.mark.parametrize(
    "layer", [conv(), conv(bias=False, groups=16), nn.ConvTranspose2d(16, 16, 3, stride=2, groups=2)], ids=repr
)
def test_batch_norm_is_folded_into_a_convolution(fused, layer):
    (node,) = fused(nn.Sequential(layer, batch_norm()), IMAGE)
    assert node.args[3] is SUM


def test_batch_norm_is_folded_into_a_linear_layer(fused):
    (node,) = fused(nn.Sequential(nn.Linear(16, 16), batch_norm(nn.BatchNorm1d)), TOKENS[0])
    assert node.args[3] is SUM


def test_batch_norm_over_another_axis_is_not_folded(fused):
    (node,) = fused(nn.Sequential(nn.Linear(16, 16), batch_norm(nn.BatchNorm1d)), values(2, 16, 16))
    assert node.args[3] is not SUM


def test_batch_norm_is_not_folded_into_a_layer_with_another_reader(fused):
    model = Function(lambda m, x: (y := m.conv(x), m.norm(y)), conv=conv(), norm=batch_norm())
    assert names(fused(model, IMAGE)) == "conv map_reduce"


def test_zero_padding_is_folded(fused):
    assert names(fused(nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), conv(stride=2, padding=1)), IMAGE)) == "conv"


@pytest.mark.parametrize(
    ("pad", "layer"),
    [
        (nn.ConstantPad2d(1, 0.5), conv()),
        (nn.ZeroPad2d((-1, 1, 0, 0)), conv()),
        (nn.ZeroPad3d((0, 0, 0, 0, 1, 0)), nn.Conv2d(17, 16, 3)),
        (nn.ZeroPad2d(1), nn.ConvTranspose2d(16, 16, 3)),
    ],
)
def test_other_padding_stays(fused, pad, layer):
    assert names(fused(nn.Sequential(pad, layer), IMAGE)) == "pad conv"


def test_a_chain_that_forks_and_meets_is_one_kernel(fused):
    assert names(fused(lambda x: (y := x * 2 + 1).tanh() * y.sigmoid() - y, TOKENS)) == "map_reduce"


def test_a_smaller_operand_is_not_recomputed_for_each_element(fused):
    assert names(fused(lambda x: x * x[:, :1].exp(), TOKENS)) == "map_reduce map_reduce"


def test_a_very_long_chain_is_split(fused):
    def function(x):
        for step in range(60):
            x = x * 0.9 + step
        return x

    assert 1 < len(fused(function, TOKENS)) < 5


def test_rms_norm_from_its_parts_is_one_kernel(fused):
    assert (
        names(fused(lambda x: (x + 1) * ((x + 1).pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), TOKENS)) == "map_reduce"
    )


def test_reductions_over_different_axes_stay_apart(fused):
    assert names(fused(lambda x: x.softmax(0).softmax(1), TOKENS)) == "map_reduce map_reduce"


def test_a_look_up_joins_the_norm_after_it_but_not_its_table(fused):
    function = lambda x, ids: F.layer_norm(F.embedding(ids, x[0] * 2), (16,))  # noqa: E731
    assert names(fused(function, TOKENS, torch.tensor([[4, 0, 2]]))) == "map_reduce map_reduce"


def test_activation_and_residual_become_an_epilogue(fused):
    assert names(fused(Function(lambda m, x: F.gelu(m.conv(x) + x), conv=conv(padding=1)), IMAGE)) == "conv"


@pytest.mark.parametrize(
    "after", [lambda y: (y, y.relu()), lambda y: y.softmax(-1), lambda y: y + torch.arange(3).view(3, 1, 1, 1)]
)
def test_no_epilogue_with_a_second_reader_a_reduction_or_a_larger_result(fused, after):
    assert (
        names(fused(Function(lambda m, x: after(m.layer(x)), layer=nn.Linear(16, 16)), TOKENS)) == "linear map_reduce"
    )


def test_query_key_and_value_are_merged(fused):
    layers = {"q": nn.Linear(16, 16), "k": nn.Linear(16, 5, bias=False), "v": nn.Linear(16, 7)}
    assert names(fused(Function(lambda m, x: (m.q(x), m.k(x), m.v(x)), **layers), TOKENS)) == "linear"


@pytest.mark.parametrize("function", [lambda m, x: (m.a(x), m.b(x).relu()), lambda m, x: (m.a(x[0]), m.b(x[1]))])
def test_layers_with_other_epilogues_or_inputs_are_not_merged(fused, function):
    assert names(fused(Function(function, a=nn.Linear(16, 16), b=nn.Linear(16, 16)), TOKENS)) == "linear linear"


def test_repeats_are_computed_once_and_returned_apart(fused):
    nodes = fused(lambda x: (x @ x.mT, x @ x.mT), TOKENS)
    assert [node.target for node in nodes] == [compute.matmul]


def test_numbers_that_only_compare_equal_are_no_repeats(fused):
    assert len(fused(lambda x: (x.copysign(0.0), x.copysign(-0.0), x.int() * 1, x.int() * 1.0), TOKENS)) >= 4


def test_images_stay_channels_last_between_convolutions():
    def function(m, x):
        x = m.first(x)
        y = F.interpolate(m.middle(F.max_pool2d(m.norm(x).relu(), 2)), scale_factor=2)
        return m.last(F.pad(torch.cat([x, y], 1), (1, 1, 1, 1), value=1))

    parts = {"first": conv(), "norm": nn.GroupNorm(4, 16), "middle": conv(padding=1), "last": nn.Conv2d(32, 16, 3)}
    copied = []
    with pytest.MonkeyPatch.context() as patch:
        copy = Planner.copy
        patch.setattr(Planner, "copy", lambda self, view, *rest: copied.append(view.shape) or copy(self, view, *rest))
        compare(Function(function, **parts), values(2, 16, 10, 10))
    assert [shape for shape in copied if shape[0] == 2] == [(2, 16, 10, 10), (2, 16, 8, 8)], (
        "only the input and the result change their layout"
    )


@pytest.mark.parametrize(
    ("product", "is_shared"),
    [
        (lambda w, x: x.flatten(0, 1) @ w.repeat(len(x), 1, 1).mT, True),
        (lambda w, x: x @ w.mT[None], True),
        (lambda w, x: x.flatten(0, 1) @ w.repeat_interleave(len(x), 0).mT, False),
        (lambda w, x: x.transpose(0, 1) @ w.mT[:, None], False),
    ],
)
def test_constant_matrices_that_repeat_over_the_batch_are_packed_once(fused, product, is_shared):
    nodes = fused(Function(lambda m, x: product(m.weight, x).relu(), weight=values(16, 9, 7)), IMAGE)
    (matmul,) = [node for node in nodes if node.target is compute.matmul]
    assert (level_of(matmul.args[1]) is Level.CONSTANT) == is_shared

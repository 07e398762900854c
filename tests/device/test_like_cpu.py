import copy
import io
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from torchweld.ipex import DEVICE
from torchweld.ipex._device.memory import InternalBuffer, from_buffer, memory_of


def assert_same(actual, expected):
    assert_close(actual, expected, check_device=False, rtol=1e-5, atol=1e-5)


def on_both(program):
    results = []
    for place in (DEVICE, "cpu"):
        torch.manual_seed(0)
        results.append(program(place))
    assert_same(*results)


def unwritten():
    """As a convolution leaves its result, and the values."""
    values = torch.randn(2, 3, 4, 4)
    tensor = from_buffer(InternalBuffer(values.contiguous(memory_format=torch.channels_last)), values.stride())
    assert not memory_of(tensor).is_plain
    return tensor, values


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not options)  # newer torch refuses the old format


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        reloaded,
        lambda x: reloaded(x, _use_new_zipfile_serialization=False),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.cpu().to(DEVICE),
        lambda x: torch.tensor(x.tolist(), device=DEVICE),
    ],
)
def test_a_copy_has_values_that_were_not_yet_plain(duplicate):
    tensor, values = unwritten()
    result = duplicate(tensor)
    tensor.zero_()
    assert result.device.type == DEVICE
    assert_same(result, values)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_of_aliases_are_aliases(duplicate):
    base = torch.zeros(4, device=DEVICE)
    base, view = duplicate([base, base[2:]])
    view += 1
    assert base.tolist() == [0, 0, 1, 1]


def test_printing():
    assert repr(torch.tensor([1.5, 2], device=DEVICE)) == "tensor([1.5000, 2.0000], device='dpcpp:0')"


def test_weights_stay_tied_and_data_crosses_devices():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    model.to(DEVICE)
    assert model[0].weight is model[1].weight is weight
    for place in ("cpu", DEVICE):
        weight.data = torch.ones(2, 2, device=place)
        assert (weight.device.type, weight.sum().item()) == (place, 4)


def test_resizing_keeps_aliases():
    def program(place):
        x, out = torch.arange(4.0, device=place), torch.empty(0, device=place)
        view = x[:2]
        before = view + 1
        x.resize_(1000).fill_(3)
        assert torch.add(x, 1, out=out) is out
        return before, view + 1, out

    on_both(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_numbers_promote_as_on_the_cpu(dtype, shape):
    functions = operator.add, operator.mul, operator.truediv, operator.mod, operator.floordiv, operator.pow, torch.xlogy

    def program(place):
        x = torch.full(shape, 3, dtype=dtype, device=place, requires_grad=dtype.is_floating_point)
        return [f(*pair) for f in functions for number in (2, 2.5) for pair in ((x, number), (number, x))]

    on_both(program)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.mul_(2),
        lambda x: x[0].zero_(),
        lambda x: x.data.copy_(torch.ones(2)),
        lambda x: torch.ones(2, out=x),
        lambda x: torch._foreach_add_([x], 1),
        lambda x: x.untyped_storage().fill_(0),
        lambda x: F.batch_norm(torch.randn(3, 2, device=DEVICE), x, x.clone(), training=True),
    ],
)
def test_a_write_drops_packed_weights(write):
    x = torch.ones(2, device=DEVICE)
    memory_of(x).derived["packed"] = 1
    F.batch_norm(torch.randn(3, 2, device=DEVICE), x, x)
    assert memory_of(x).derived
    write(x)
    assert not memory_of(x).derived


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a.t() * b,
        lambda a, b: b @ a,
        lambda a, b: a.clone().mul_(b),
        lambda a, b: b.clone().mul_(a),
        lambda a, b: b.clone().mul_(a.detach()) + a,
        lambda a, b: torch.cat([b, a]),
        lambda a, b: torch.stack([b, a]),
        lambda a, b: a.clamp(min=b),
        lambda a, b: a * b.sum(),
        lambda a, b: F.embedding(a.argmax(0), b) + a,
        lambda a, b: b[a.argmax(0)] + a,
        lambda a, b: F.layer_norm(a, [4], b[0], b[1]),
        lambda a, b: F.linear(a, b, b[0]),
        lambda a, b: F.conv1d(a[None], b[..., None], b[0]),
        lambda a, b: F.conv1d(b[None], a[..., None]),
        lambda a, b: F.batch_norm(a, None, None, b[0], b[1], training=True),
        lambda a, b: F.mse_loss(a, b),
    ],
)
def test_cpu_and_device_tensors_mix(function):
    def program(place):
        a, b = torch.randn(4, 4, device=place, requires_grad=True), torch.randn(4, 4, requires_grad=True)
        result = function(a, b)
        result.square().sum().backward()
        assert (a.grad.device.type, b.grad.device.type) == (place, "cpu")
        return result, a.grad, b.grad

    on_both(program)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nn.LSTM(8, 4, 2, bidirectional=True), lambda m, x: m(x)),
        (lambda: nn.LSTM(8, 4), lambda m, x: m(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[1]),
        (lambda: nn.GRU(8, 4), lambda m, x: m(x)),
        (lambda: nn.RNN(8, 4), lambda m, x: m(x)),
        (lambda: nn.LSTMCell(8, 4), lambda m, x: m(x[0])),
        (lambda: nn.GRUCell(8, 4), lambda m, x: m(x[0])),
        (lambda: nn.MultiheadAttention(8, 2, batch_first=True), lambda m, x: m(x, x, x)),
        (lambda: nn.Linear(8, 8), lambda m, x: checkpoint(lambda x: F.dropout(m(x)), x, use_reentrant=False)),
        (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), 1),
            lambda m, x: m(x, src_key_padding_mask=torch.tensor([[False, True]] * 3, device=x.device)),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_layers(make, call, training):
    def program(place):
        module, x = make().to(place).train(training), torch.randn(3, 2, 8, device=place)
        with torch.set_grad_enabled(training):
            results = tree_leaves(call(module, x))
        is_nested_inside = isinstance(module, nn.TransformerEncoder) and not training
        assert {result.device.type for result in results} == {"cpu" if is_nested_inside else place}
        if training:
            sum(result.sin().sum() for result in results).backward()
        return results, [parameter.grad for parameter in module.parameters()]

    on_both(program)


def test_attention_uses_the_cpus_kernel():
    x = torch.randn(2, 2, 16, 8)
    actual = F.scaled_dot_product_attention(*[x.to(DEVICE)] * 3, is_causal=True)
    assert torch.equal(actual.cpu(), F.scaled_dot_product_attention(x, x, x, is_causal=True))


def test_a_tiny_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}

    def program(place):
        model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).eval().to(place)
        mask = torch.tensor([[1, 1, 0]], device=place)
        result = model(torch.tensor([[1, 2, 3]], device=place), mask).pooler_output
        result.sum().backward()
        return result, [parameter.grad for parameter in model.parameters()]

    on_both(program)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_optimizers(options):
    def program(place):
        layer = nn.Linear(3, 2).to(place)
        optimizer = torch.optim.AdamW(layer.parameters(), **options)
        for _ in range(2):
            layer(torch.randn(4, 3, device=place)).square().sum().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), 1)
            optimizer.step()
        return list(layer.parameters())

    on_both(program)


def test_autocast():
    def program(place):
        layer, x = nn.Linear(4, 4).to(place), torch.randn(2, 4, device=place)
        with torch.autocast(place, torch.bfloat16):
            result = layer(x).relu()
            loss = F.mse_loss(result, x)
        loss.backward()
        return result, loss, layer.weight.grad

    on_both(program)


def test_the_cpus_autocast_leaves_the_device_alone():
    x = torch.ones(2, 2, device=DEVICE)
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


def test_inference_mode_and_forward_gradients():
    def program(place):
        x = torch.randn(3, device=place)
        with torch.inference_mode():
            y = (x * x).add_(x)
        x.add_(1)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x + 1)
            tangent = torch.autograd.forward_ad.unpack_dual(dual * dual).tangent
        return y, tangent, torch.vmap(torch.func.grad(lambda a: (a * a).sum()))(x)

    on_both(program)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_become_dense(kind):
    def program(place):
        layer = kind(4, 2, sparse=True).to(place)
        layer(torch.tensor([[1, 1, 3]], device=place)).sum().backward()
        return layer.weight.grad.to_dense()

    on_both(program)


def test_a_backward_pass_takes_a_cpu_gradient():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    (x * 2).backward(torch.ones(2))
    assert x.grad.tolist() == [2, 2]

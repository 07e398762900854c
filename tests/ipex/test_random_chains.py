"""Random chains of operators, views and writes give the CPU's values on every alias."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ipex.helpers import DEVICE, assert_agrees, through_convolution

STEPS = [
    *(lambda x, _: through_convolution(x),) * 4,
    lambda x, _: x.relu(),
    lambda x, _: x.clone(),
    lambda x, _: x.contiguous(memory_format=torch.channels_last),
    lambda x, _: F.max_pool2d(x, 3, 1, 1),
    lambda x, _: F.avg_pool2d(x, 3, 1, 1),
    lambda x, y: x + y,
    lambda x, y: torch.cat([x, y], 1)[:, 2:6],
    lambda x, _: x.transpose(1, 3),
    lambda x, _: x.permute(0, 2, 3, 1),
    lambda x, _: x.detach(),
    lambda x, _: x.reshape(8, 16).view(2, 4, 4, 4),
    lambda x, _: x.relu_(),
    lambda x, _: x.mul_(-0.5),
    lambda x, y: x.add_(y.clone()),
    lambda x, _: x.add_(x),
    lambda x, y: x.copy_(y.clone()),
    lambda x, y: torch.mul(y.clone(), 0.5, out=x),
    lambda x, _: (x.split(2, 1)[1].add_(1), x)[1],
    lambda x, _: (x[1, :, 2].sigmoid_(), x)[1],
]


def ignoring_layers(step):
    return lambda x, y, _: step(x, y)


def writing(write):
    return lambda x, y, layers: (write(x, y, *layers), x)[1]


def add_in_place(x, y, _):
    return x.add_(x if x.untyped_storage() is y.untyped_storage() else y)


JOINING = [
    *(lambda x, _, layers: layers[0](x),) * 3,
    *(lambda x, _, layers: layers[1](layers[0](x)),) * 2,
    lambda x, y, layers: layers[1](layers[0](x)).add_(y).relu_(),
    lambda x, y, layers: (y + layers[0](x)).relu(),
    lambda x, _, layers: layers[1](x),
    lambda x, *_: x.relu(),
    lambda x, *_: x.relu_(),
    lambda x, y, _: x + y,
    add_in_place,
]
WRITING = [
    lambda x, y, conv, norm: conv.weight.neg_(),
    lambda x, y, conv, norm: conv.weight.data[1].mul_(0.5),
    lambda x, y, conv, norm: setattr(conv.weight, "data", conv.weight.flip(0)),
    lambda x, y, conv, norm: conv.bias.add_(0.5),
    lambda x, y, conv, norm: norm.running_mean.add_(0.5),
    lambda x, y, conv, norm: norm.running_var.data[2:].mul_(2),
    lambda x, y, conv, norm: setattr(norm.bias, "data", norm.bias - 1),
    lambda x, y, conv, norm: norm.load_state_dict({**norm.state_dict(), "weight": -norm.weight.cpu()}),
    lambda x, y, conv, norm: F.batch_norm(y, norm.running_mean, norm.running_var, training=True),
    lambda x, y, conv, norm: y.mul_(-0.5),
    lambda x, y, conv, norm: y[0].zero_(),
]
WITH_LAYERS = [*JOINING * 4, *map(writing, WRITING), *map(ignoring_layers, STEPS[4:])]


@pytest.mark.parametrize("seed", range(60))
def test_operators_views_and_writes(seed):
    choose, x = random.Random(seed), torch.randn(2, 4, 4, 4)
    pairs = [(x.to(DEVICE), x)]
    for _ in range(20):
        step, first, second = choose.choice(STEPS), choose.choice(pairs[-3:]), choose.choice(pairs)
        pairs.append(tuple(map(step, first, second)))
        if choose.random() < 0.15:
            assert_agrees(*choose.choice(pairs))
    for result, expected in pairs:
        assert result.stride() == expected.stride()
        assert_agrees(result, expected)


def start_of_chain():
    layers, x = nn.ModuleList([nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4).eval()]), torch.randn(2, 4, 4, 4)
    for tensor in (*layers[1].parameters(), layers[1].running_mean, layers[1].running_var):
        tensor.data.uniform_(0.5, 1.5)
    return (copy.deepcopy(layers).to(DEVICE), layers), (x.to(DEVICE), x)


def follow_chain(seed, start, call=lambda function: function()):
    """Without gradients, so convolutions are deferred. Tensors are dropped on the way, and `call` runs each step."""
    choose, layers, pairs = random.Random(seed), start[0], [start[1]]

    @torch.no_grad()
    def take_step():
        step, first, second = choose.choice(WITH_LAYERS), choose.choice(pairs[-2:]), choose.choice(pairs)
        pairs.append(tuple(map(step, first, second, layers)))

    for _ in range(30):
        call(take_step)
        if choose.random() < 0.5:
            del pairs[choose.randrange(-min(len(pairs), 3), -1)]
        if choose.random() < 0.05:
            call(lambda: assert_agrees(*choose.choice(pairs)))
    for result, expected in choose.sample(pairs, len(pairs)):
        assert result.stride() == expected.stride()
        assert_agrees(result, expected)


@pytest.mark.parametrize("seed", range(100))
def test_deferred_layers_whose_tensors_are_written_and_freed(seed):
    torch.manual_seed(seed)
    follow_chain(seed, start_of_chain())


@pytest.mark.parametrize("seed", range(100, 120))
def test_a_chain_that_threads_take_in_turn(seed):
    choose = random.Random(seed)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        follow_chain(seed, start_of_chain(), lambda step: choose.choice([one, one, other]).submit(step).result())


def test_chains_in_threads_at_once():
    """Each thread's writes run the others' convolutions."""
    seeds = range(120, 160)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(follow_chain, seeds, [start_of_chain() for _ in seeds]))

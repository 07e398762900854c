"""Ordinary code that looks risky, and is still one capture and one native call."""

import copy
import dataclasses
import gc
import logging
import math
import time
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchweld
from tests.frontend.parity import assert_only_kernels_ran, assert_same_call, net


@dataclasses.dataclass
class Config:
    width: int = 4
    grad: bool = False


@torch.autocast("cpu", enabled=False)
def uncast(m, x):
    return x.cos()


@torch.no_grad()
def ungraded(m, x):
    return x.cos()


def asserting(m, x):
    torch._assert(x.dim() == 2, f"expected a matrix, not {x.shape}")
    return x * 2


def choosing_attention(m, x):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)


FORWARDS = {
    "autocast as a decorator": uncast,
    "no_grad as a decorator": ungraded,
    "a message with a size": asserting,
    "sdpa_kernel": choosing_attention,
    "an effect that is switched off": lambda m, x: print(x) if m.verbose else x * 2,
    "the type of a layer": lambda m, x: m.fc(x) if type(m.fc) is nn.Linear else x,
    "the type of a weight": lambda m, x: x if m.fc.weight.__class__.__name__ == "Params4bit" else m.fc(x),
    "a field named like a tensor's": lambda m, x: x if m.config.grad else x * 2,
    "a computed name beside a logger": lambda m, x: getattr(m, f"f{m.letter}")(x),
    "torch.distributed": lambda m, x: (
        x if torch.distributed.is_available() and torch.distributed.is_initialized() else x * 2
    ),
    "checkpoint": lambda m, x: checkpoint(m.fc, x, use_reentrant=False),
    "copies": lambda m, x: x * copy.deepcopy(m.config).width * dataclasses.asdict(m.config)["width"],
    "arithmetic": lambda m, x: x * math.sqrt(m.config.width) * float(np.sqrt(2 / np.pi)),
    "a namespace": lambda m, x: x * m.options.scale,
}


@pytest.mark.parametrize("name", FORWARDS)
@torch.no_grad()
def test_it_is_one_native_call(name):
    settings = {"config": Config(), "options": types.SimpleNamespace(scale=2.0), "verbose": False, "letter": "c"}
    model = net(FORWARDS[name], fc=nn.Linear(4, 4), log=logging.getLogger("model"), **settings)
    fast = torchweld.optimize(model)
    for size in (3, 4, 5):
        assert_same_call(fast, model, torch.randn(size, 4))
    assert_only_kernels_ran(fast)
    assert torchweld.explain(fast).captures == 1


@torch.no_grad()
def test_a_dora_adapter():
    import peft

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], use_dora=True)).eval()
    fast = torchweld.optimize(model)
    for _ in range(2):
        assert_same_call(fast, model, input_ids=torch.arange(8)[None])
    assert_only_kernels_ran(fast)


@torch.no_grad()
def test_the_garbage_collector_may_run_anything():
    times = []
    gc.callbacks.append(note := lambda phase, info: times.append(time.time()))
    try:
        fast = torchweld.optimize(net(lambda m, x: x * len([[] for _ in range(3000)])))
        fast(torch.ones(3))
    finally:
        gc.callbacks.remove(note)
    assert times
    assert_only_kernels_ran(fast)

"""Small models of the kinds that IPEX's examples use, and the check that every program ends with."""

import torch
import transformers as hf
from torch import nn

import torchweld
from tests.support.last_call import native_runs
from tests.support.precision import Block, error

BOUNDS = {"fp32": 1e-5, "bf16": 0.03, "fp16": 0.004, "int8": 0.06, "int4": 0.25}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}


def classifier():
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(*stem, Block(16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)).eval()


def bert(kind=hf.BertModel):
    return kind(hf.BertConfig(vocab_size=100, **_SIZES)).eval()


def llama():
    config = hf.LlamaConfig(vocab_size=100, initializer_range=0.04, eos_token_id=None, pad_token_id=0, **_SIZES)
    return hf.LlamaForCausalLM(config).eval()


def precisions(model):
    """Of the linear and convolution layers that have run."""
    steps = torchweld.explain(model).steps
    return {step.precision.split()[0] for step in steps if {"addmm", "mm", "convolution"} & set(step.operators)}


def check(model, result, expected, precision):
    """The model's last call ran on generated kernels alone, in this precision, and agrees with eager."""
    assert native_runs(model) and precisions(model) - {"int8" * (precision == "int4")} == {precision}
    assert not torchweld.explain(model).fallbacks
    assert error(result, expected) < BOUNDS[precision]
    assert precision == "fp32" or not torch.equal(result.float(), expected)

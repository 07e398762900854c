"""Tiny models of well-known architectures, with random weights."""

import logging

import pytest
import torch
import transformers as hf
from torch import nn

import torchweld
from tests.frontend.parity import (
    assert_kernels_ran,
    assert_only_kernels_ran,
    assert_same,
    assert_same_call,
    assert_same_error,
    net,
    traces,
)

ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {"vocab_size": 50, "max_position_embeddings": 24, "initializer_range": 0.2}


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def bert():
    return hf.BertModel(hf.BertConfig(**ENCODER, **TEXT)).eval()


def tokens(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length - padding :] = 0
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}


def mobilenet():
    model = hf.MobileNetV2Model(hf.MobileNetV2Config(depth_multiplier=0.25, initializer_range=0.3))
    del model.layer[3:]
    model.conv_1x1 = nn.Conv2d(8, 16, 1)
    return model


def hifi_gan():
    sizes = {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4], "upsample_initial_channel": 32}
    blocks = {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]}
    return hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(model_in_dim=8, initializer_range=0.1, **sizes, **blocks))


def unet():
    def block(channels_in, channels_out):
        return nn.Sequential(
            nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.GroupNorm(2, channels_out), nn.SiLU()
        )

    def forward(self, x):
        skip = self.first(x)
        low = self.middle(nn.functional.max_pool2d(skip, 2))
        resized = nn.functional.interpolate(low, size=skip.shape[2:], mode="bilinear")
        return self.last(torch.cat([skip, self.up(low), resized], 1))

    return net(forward, first=block(3, 8), middle=block(8, 16), up=nn.ConvTranspose2d(16, 8, 2, 2), last=block(32, 2))


def transformer_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2).eval()


FLOAT_MODELS = {
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])),
        (3, 32, 32),
    ),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**ENCODER, image_size=16, patch_size=4)), (3, 16, 16)),
    "mobilenet": (mobilenet, (3, 32, 32)),
    "hifi_gan": (hifi_gan, (6, 8)),
    "unet": (unet, (3, 8, 12)),
    "transformer_encoder": (transformer_encoder, (5, 16)),
}
TEXT_MODELS = {
    "bert": bert,
    "distilbert": lambda: hf.DistilBertModel(hf.DistilBertConfig(dim=32, n_layers=1, n_heads=2, hidden_dim=48, **TEXT)),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**ENCODER, **TEXT)),
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**ENCODER, **TEXT, num_key_value_heads=1, use_cache=False)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=2)),
}


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_models_of_floats_run_on_kernels_alone(name):
    build, shape = FLOAT_MODELS[name]
    model = build().eval()
    fast = torchweld.optimize(model)
    for batch in (1, 3):
        assert_same_call(fast, model, torch.randn(batch, *shape))
    assert_only_kernels_ran(fast)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_one_trace_serves_every_batch_length_and_padding(name, caplog):
    model = TEXT_MODELS[name]().eval()
    fast = torchweld.optimize(model)
    with caplog.at_level(logging.INFO, "torchweld"):
        for sizes in ((1, 7), (3, 12, 5), (2, 2, 1), (1, 20), (1, 7, 3)):
            assert_same_call(fast, model, **tokens(*sizes))
    assert traces(caplog) == 1
    for sizes in ((2, 1), (1, 22)):
        assert_same_call(fast, model, **tokens(*sizes))
    assert_kernels_ran(fast)
    assert not torchweld.explain(fast).fallbacks


def test_bert_refuses_what_eager_refuses():
    model = bert()
    fast = torchweld.optimize(model)
    for _ in ("before a good call", "after one"):
        assert_same_error(fast, model, **tokens(1, 25))
        assert_same_error(fast, model, **tokens(1, 5) | {"input_ids": torch.full((1, 5), 50)})
        assert_same_error(fast, model, **tokens(1, 5) | {"input_ids": torch.rand(1, 5)})
        assert_same_call(fast, model, **tokens(2, 24, 3))
    assert_kernels_ran(fast)


def test_hidden_states_on_request():
    model = bert()
    fast = torchweld.optimize(model)
    for wanted in (True, False, True):
        assert_same_call(fast, model, **tokens(2, 6, 2), output_hidden_states=wanted)
    assert_only_kernels_ran(fast)


def test_transformer_encoder_with_padding():
    model = transformer_encoder()
    fast = torchweld.optimize(model)
    for lengths in ([5, 3], [2, 4]):
        padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
        assert_same_call(fast, model, torch.randn(2, 5, 16), src_key_padding_mask=padding)


def test_lstm():
    def forward(self, x):
        states, last = self.lstm(x)
        return self.head(states), last

    model = net(forward, lstm=nn.LSTM(4, 8, 2, batch_first=True, bidirectional=True), head=nn.Linear(16, 3))
    fast = torchweld.optimize(model)
    for shape in ((1, 3, 4), (2, 5, 4)):
        assert_same_call(fast, model, torch.randn(shape))
    assert_kernels_ran(fast)


def test_generate_with_a_left_padded_batch():
    sizes = {"vocab_size": 50, "n_positions": 24, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, pad_token_id=0)).eval()
    fast = torchweld.optimize(model)
    prompt = {name: tensor.flip(1) for name, tensor in tokens(2, 6, 3).items()}
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = fast.generate(**prompt, **options), model.generate(**prompt, **options)
    assert_same((actual.sequences, actual.logits), (expected.sequences, expected.logits))
    assert_kernels_ran(fast)

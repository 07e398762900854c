"""Small models to save."""

import torch
import transformers
from torch import nn

import torchweld


class Sampler(nn.Module):
    """Has one of most things that the format can hold. tests/data/model-v1.weld was saved from it."""

    def __init__(self):
        super().__init__()
        self.words, self.conv = nn.Embedding(12, 8), nn.Conv1d(8, 8, 3, stride=2, padding=1)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 4)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens, scale=1.0):
        self.calls += 1
        x = self.norm(self.conv(self.words(tokens).transpose(1, 2)).relu().transpose(1, 2))
        x = nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]
        logits = self.head(x) * torch.tensor([1.0, 2.0, 3.0, 4.0]) * scale
        logits[:, 0] = 0
        return {"logits": logits, "first": logits[0], "best": logits.cumsum(1).max(-1), "length": x.shape[1]}


class Rounded(nn.Module):
    """Has each kind of weight that is stored rounded: tied, merged, folded, computed and transposed."""

    def __init__(self):
        super().__init__()
        self.words, self.attention = nn.Embedding(300, 72), nn.MultiheadAttention(72, 2, batch_first=True)
        self.gate, self.value = nn.Linear(72, 40), nn.utils.parametrizations.weight_norm(nn.Linear(72, 40, bias=False))
        self.conv, self.norm = nn.Conv1d(40, 24, 3, padding=1), nn.BatchNorm1d(24)
        self.up = nn.ConvTranspose1d(24, 72, 4, stride=2, groups=2)
        nn.init.normal_(self.norm.weight).data[0] = 0

    def forward(self, tokens):
        x = self.words(tokens)
        x = x + self.attention(x, x * 2, x * 3, need_weights=False)[0]
        x = self.norm(self.conv((self.gate(x) * self.value(x)).mT)).relu()
        return self.up(x).mT.contiguous() @ self.words.weight.T


def tokens(batch=2, length=9):
    return torch.arange(batch * length).view(batch, length) * 7 % 12


def mlp(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, 8)).eval()


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 24}
    config = transformers.BertConfig(vocab_size=12, num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.BertModel(config).eval()


def saved(model, path, /, *args, options=None, **kwargs):
    """The optimized model after one call, and its file loaded."""
    fast = torchweld.optimize(model, **options or {})
    fast(*args, **kwargs)
    torchweld.save(fast, path)
    return fast, torchweld.load(path)

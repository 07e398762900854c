"""Models that start from ids: a recurrent tagger, and a recommender like DLRM (Naumov and others, 2019)."""

from itertools import pairwise

import torch
from torch import nn

from benchmarks.inputs import WORDS, Clicks

_WIDTH = 64  # of the recommender's vectors


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(WORDS, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.words(words))[0])


def _layers(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(Clicks.ROWS, _WIDTH, mode="mean") for _ in range(Clicks.TABLES))
        self.register_buffer("pairs", torch.tril_indices(Clicks.TABLES + 1, Clicks.TABLES + 1, -1))
        self.bottom = _layers(Clicks.FEATURES, 512, 256, _WIDTH)
        self.top = _layers(_WIDTH + self.pairs.shape[1], 512, 256).append(nn.Linear(256, 1))

    def forward(self, features: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(features)
        vectors = torch.stack([dense, *(table(ids[:, at]) for at, table in enumerate(self.tables))], 1)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).sigmoid()

"""Small models and checks for the tests of lower precision."""

import torch
from torch import nn

import torchweld


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def layers_of(fast):
    """The steps of linear and convolution layers."""
    return [step for step in torchweld.explain(fast).steps if {"addmm", "mm", "convolution"} & set(step.operators)]


def precisions_of(fast):
    return [step.precision for step in layers_of(fast)]


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.inner = nn.Conv2d(channels, channels, 3, padding=1)
        self.depthwise = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.outer = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return torch.relu(self.outer(self.depthwise(torch.relu(self.inner(x)))) + x)


def conv_net():
    stem = nn.Conv2d(3, 24, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, Block(24), Block(24), nn.Conv2d(24, 8, 1)).eval()


def images(count=4):
    return [torch.randn(2, 3, 12, 14) for _ in range(count)]


def mlp(width=32):
    return nn.Sequential(
        nn.Linear(16, width), nn.GELU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 8)
    ).eval()


def rows(count=4):
    return [torch.randn(20, 16) for _ in range(count)]

"""A small U-Net that uses both norms, pooling, transposed convolution, upsampling and concatenation."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn


def _stage(inputs: int, outputs: int, norm: Callable[[int], nn.Module], activation: type[nn.Module]) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        norm(outputs),
        activation(),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        norm(outputs),
        activation(),
    )


class UNet(nn.Module):
    def __init__(self, width: int = 32, classes: int = 4) -> None:
        super().__init__()
        encoder = partial(_stage, norm=nn.BatchNorm2d, activation=nn.ReLU)
        decoder = partial(_stage, norm=partial(nn.GroupNorm, 8), activation=nn.SiLU)
        self.encode_full = encoder(3, width)
        self.encode_half = nn.Sequential(nn.MaxPool2d(2), encoder(width, 2 * width))
        self.encode_quarter = nn.Sequential(nn.AvgPool2d(2), encoder(2 * width, 4 * width))
        self.to_half = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.decode_half = decoder(4 * width, 2 * width)
        self.to_full = nn.Upsample(scale_factor=2, mode="bilinear")
        self.decode_full = decoder(3 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        full = self.encode_full(image)
        half = self.encode_half(full)
        quarter = self.encode_quarter(half)
        half = self.decode_half(torch.cat([half, self.to_half(quarter)], dim=1))
        full = self.decode_full(torch.cat([full, self.to_full(half)], dim=1))
        return self.head(full)

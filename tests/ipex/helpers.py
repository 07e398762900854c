"""What the tests of IPEX's interface share."""

import torch
from torch import nn

import torchweld.ipex as ipex

DEVICE = ipex.DEVICE


def assert_agrees(result, expected, bound=1e-5, scaled=True):
    assert result.device.type == DEVICE
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    scale = max(1, expected.abs().max().item()) if scaled else 1
    torch.testing.assert_close(result.detach().cpu(), expected.detach().cpu(), rtol=0, atol=bound * scale)


def through_convolution(x):
    """The same values, which the device then holds in the kernels' layout."""
    channels, axes = x.shape[1], x.dim() - 2
    identity = torch.eye(channels).view(channels, channels, *[1] * axes).to(x.device)
    return getattr(torch, f"conv{axes}d")(x, identity)


class Net(nn.Module):
    """`function(x, *layers)` as a module."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def calibrated(model, batches, path, start=None):
    conf = ipex.AmpConf(torch.int8, start)
    for batch in batches:
        with torch.no_grad(), ipex.AutoMixPrecision(conf, "calibration"):
            model(batch)
    conf.save(path)
    return ipex.AmpConf(torch.int8, path)


def kinds(module, *args):
    return [node.kind() for node in module.graph_for(*args).nodes()]

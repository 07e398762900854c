"""Random weights under which a deep model's outputs neither vanish nor saturate."""

import math

import torch
from torch import nn

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
# Well inside the range where tanh and ReLU6 still respond.
_OUTPUT_RMS = 0.5


@torch.no_grad()
def randomize(model: nn.Module, example: tuple) -> nn.Module:
    """Draws new weights from the global generator, then scales each layer by what it gives for `example`."""
    hooks = []
    for module in model.eval().modules():
        if isinstance(module, _WEIGHTED):
            module.weight.normal_()
            if module.bias is not None:
                module.bias.normal_(std=0.05)
            hooks.append(module.register_forward_hook(_rescale))
        elif isinstance(module, nn.BatchNorm2d | nn.GroupNorm):
            # The defaults are an identity, which would hide a norm that is folded wrongly.
            module.weight.uniform_(0.8, 1.2)
            module.bias.normal_(std=0.05)
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(std=0.05)
                module.running_var.uniform_(0.8, 1.2)
    model(*example)
    for hook in hooks:
        hook.remove()
    return model


def _rescale(layer: nn.Module, args: tuple, output: torch.Tensor) -> torch.Tensor:
    octaves = math.log2(_OUTPUT_RMS / output.square().mean().sqrt().item())
    # Coarse steps give every process the same weights, however its sums were rounded.
    layer.weight *= 2 ** (round(4 * octaves) / 4)
    return layer.forward(*args)

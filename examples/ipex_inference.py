"""Inference on the dpcpp device, eager and scripted."""

import torch
from torch import nn

import torchweld.ipex as ipex

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
).eval()
images = torch.randn(4, 3, 32, 32)

with torch.no_grad():
    on_cpu = model(images)
    model, images = model.to(ipex.DEVICE), images.to(ipex.DEVICE)
    scripted = torch.jit.script(model)
    for name, run in (("eager", model), ("scripted", scripted)):
        print(f"{name}: largest difference from CPU {(run(images).cpu() - on_cpu).abs().max():.1e}")
    print("steps:", *(node.kind() for node in scripted.graph_for(images).nodes()))

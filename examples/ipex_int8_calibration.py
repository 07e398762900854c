"""Calibrates a model on the dpcpp device, saves configure.json in the current folder, and runs in int8."""

import torch
from torch import nn

import torchweld.ipex as ipex

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 7 * 7, 10))
model = model.eval().to(ipex.DEVICE)
*batches, unseen = (torch.randn(8, 3, 16, 16).to(ipex.DEVICE) for _ in range(9))

with torch.no_grad():
    conf = ipex.AmpConf(torch.int8)
    for batch in batches:
        with ipex.AutoMixPrecision(conf, running_mode="calibration"):
            model(batch)
    conf.save("configure.json")

    with ipex.AutoMixPrecision(ipex.AmpConf(torch.int8, "configure.json")):
        result = model(unseen)
    print("stored in int8:", ipex.is_int8_dil_tensor(result))
    print(f"largest difference from fp32: {(result - model(unseen)).abs().max().item():.3f}")

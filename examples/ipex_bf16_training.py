"""Trains a small net on scikit-learn's digits with automatic bf16. The weights and their gradients stay in fp32."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import torchweld.ipex as ipex

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
images = (torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16).to(ipex.DEVICE)
labels = torch.tensor(labels).to(ipex.DEVICE)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), ipex.LinearFuseRelu(16 * 6 * 6, 64), nn.Linear(64, 10)
).to(ipex.DEVICE)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
conf = ipex.AmpConf(torch.bfloat16)

for _ in range(6):
    for batch, answers in zip(images[:1500].split(100), labels[:1500].split(100)):
        with ipex.AutoMixPrecision(conf, running_mode="training"):
            loss = nn.functional.cross_entropy(model(batch), answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

with torch.no_grad(), ipex.AutoMixPrecision(conf):
    logits = model.eval()(images[1500:])
print("stored in bf16:", ipex.is_bf16_dil_tensor(logits))
print(f"accuracy on unseen digits: {(logits.argmax(1) == labels[1500:]).float().mean().item():.3f}")

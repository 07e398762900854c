"""Trains a small convolutional net on scikit-learn's digits, in eager and under torchweld, from the same seed."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torchweld

digits = load_digits()
images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
train_images, test_images, train_labels, test_labels = train_test_split(images, labels, random_state=0)


def new_model():
    torch.manual_seed(0)
    first = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    second = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10))


def accuracy_after_training(model):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    model.train()
    for _ in range(8):
        for batch in torch.randperm(len(train_images)).split(64):
            nn.functional.cross_entropy(model(train_images[batch]), train_labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        return (model.eval()(test_images).argmax(1) == test_labels).float().mean()


print(f"eager: {accuracy_after_training(new_model()):.3f}")
fast = torchweld.optimize(new_model())
print(f"torchweld: {accuracy_after_training(fast):.3f}")
print(f"share of generated kernels: {torchweld.explain(fast).native_share:.2f}")

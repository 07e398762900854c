"""Values that follow from the weights alone, however long the way to them."""

import torch
from torch import nn

from tests.support.modules import compare


class ManyWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(8, 8) for _ in range(400))

    def forward(self, x):
        return x @ sum(self.weights)


class Orthogonalised(nn.Linear):
    """Each round reads the last one's result four times, so the paths to the weight number 4 ** 20."""

    def forward(self, x):
        w = self.weight
        for _ in range(20):
            w = 1.5 * w - 0.5 * w @ w.T @ w
        return x @ w


def test_sum_of_many_weights():
    compare(ManyWeights(), torch.randn(2, 8), tolerance=1e-3)


def test_weight_that_is_refined_in_rounds():
    compare(Orthogonalised(8, 8), torch.randn(2, 8), tolerance=1e-3)

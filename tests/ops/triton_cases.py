"""Shapes that reach every branch of the Triton kernel. As a program, it checks them in Triton's interpreter."""

import torch

from tests.ops.weight_norm_oracle import assert_accurate, inputs
from torchweld.ops._weight_norm import cuda, definition

# The middle axis is the one kept.
ONE_LAUNCH = [(7, 5, 3), (1, 70, 5), (1, 2, 4097), (33, 130, 1), (3, 2, 300)]
TWO_LAUNCHES = [(1, 1, 30001), (601, 70, 1), (530, 11, 7), (5, 2, 2100)]
# The interpreter is slow, so the narrow types take one shape of each kind.
INTERPRETED = [(shape, torch.float32) for shape in ONE_LAUNCH + TWO_LAUNCHES] + [
    (shape, dtype) for shape in (ONE_LAUNCH[0], TWO_LAUNCHES[0]) for dtype in (torch.float16, torch.bfloat16)
]


def check_kernel(shape, dtype, device):
    v, g, grad = inputs(shape, 1, dtype, 3000, device)
    weight, norms = cuda.forward(v, g, 1)
    assert_accurate((weight, *cuda.backward(grad, v, g, norms, 1)), v, g, grad, 1)


if __name__ == "__main__":
    del definition.forward, definition.backward  # so that only the kernel can answer
    torch.set_num_threads(1)
    for shape, dtype in INTERPRETED:
        check_kernel(shape, dtype, "cpu")
        print("passed", shape, dtype)

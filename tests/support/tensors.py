"""Hypothesis strategies for sizes and layouts, and tensors to fill them."""

import math

import torch
from hypothesis import strategies as st

SPECIALS = (math.nan, math.inf, -math.inf, 0.0, -0.0)


def around(*edges):
    """Sizes on, just under and just over each edge."""
    return st.sampled_from(sorted({max(edge + step, 1) for edge in edges for step in (-1, 0, 1)}))


def values(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(hash((seed, *shape)) % (1 << 31))
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (0 if dtype == torch.uint8 else -100, 100)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def with_specials(tensor, specials=SPECIALS):
    """A copy with one of each special value, spread evenly."""
    flat = tensor.flatten().clone()
    for index, special in enumerate(specials):
        flat[(2 * index + 1) * len(flat) // (2 * len(specials))] = special
    return flat.view(tensor.shape)


@st.composite
def tensors(draw, *shape, dtype=torch.float32):
    """Dense in any order of the axes, or with gaps along one."""
    tensor = values(*shape, dtype=dtype, seed=draw(st.integers(0, 99)))
    layout = draw(st.sampled_from(["plain", "permuted", "gaps"])) if shape else "plain"
    if layout == "plain":
        return tensor
    strides, step = [0] * len(shape), 1
    gap = draw(st.integers(0, len(shape) - 1)) if layout == "gaps" else None
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = step = step * (2 if axis == gap else 1)
        step *= shape[axis]
    return torch.empty_strided(shape, strides, dtype=dtype).copy_(tensor)


@st.composite
def broadcasting_to(draw, *shape, dtype=torch.float32):
    sizes = [size if draw(st.booleans()) else 1 for size in shape]
    return draw(tensors(*sizes[draw(st.integers(0, len(shape))) // 2 :], dtype=dtype))

"""The Triton kernel of weight norm and its gradients, on dense tensors of the axes (outer, channel, inner)."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _tile(
    step: tl.tensor,
    channel: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of these channels' `step`th tile, and which of them exist."""
    along = (inner - 1) // INNER + 1
    down = tl.cast(step // along, tl.int64) * OUTER + tl.arange(0, OUTER)[:, None, None]
    right = tl.cast(step % along, tl.int64) * INNER + tl.arange(0, INNER)[None, None, :]
    across = channel[None, :, None]
    return (down * channels + across) * inner + right, (down < outer) & (across < channels) & (right < inner)


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def weight_norm_kernel(
    v: tl.tensor,
    g: tl.tensor,
    norms: tl.tensor,
    result: tl.tensor,
    grad: tl.tensor,
    grad_g: tl.tensor,
    partial_sums: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    parts: tl.tensor,
    OUTER: tl.constexpr,
    CHANNELS: tl.constexpr,
    INNER: tl.constexpr,
    PARTS: tl.constexpr,
    SCALES: tl.constexpr,
) -> None:
    """Forward if `grad` is None. Otherwise `norms` is read, and `result` is the gradient of `v`.

    A block takes one part of CHANNELS channels. With one part, it sums and then scales. With more, a first launch
    leaves each part's sums and a second joins them and scales: without atomics, every run gives the same bits.
    """
    groups = (channels - 1) // CHANNELS + 1
    part = tl.program_id(0) // groups
    channel = (tl.program_id(0) % groups).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < channels
    steps = ((outer - 1) // OUTER + 1) * ((inner - 1) // INNER + 1)

    if PARTS > 1 and SCALES:
        every = tl.arange(0, PARTS)[:, None]
        total = tl.sum(_read(partial_sums + every * channels + channel[None, :], (every < parts) & exists[None, :]), 0)
    else:
        products = tl.zeros((OUTER, CHANNELS, INNER), tl.float32)
        step = part
        while step < steps:  # not `range`, on which Triton 3.6's interpreter fails beside NumPy 2.4
            offsets, mask = _tile(step, channel, outer, channels, inner, OUTER, INNER)
            x = _read(v + offsets, mask)
            if grad is None:
                products += x * x
            else:
                products += x * _read(grad + offsets, mask)
            step += parts
        total = tl.sum(tl.sum(products, 2), 0)

    if SCALES:
        if grad is None:
            norm = tl.sqrt_rn(total)
            if part == 0:
                tl.store(norms + channel, norm, exists)
        else:
            norm = _read(norms + channel, exists)
            if part == 0:
                tl.store(grad_g + channel, total / norm, exists)
        gain = (_read(g + channel, exists) / norm)[None, :, None]
        overlap = (total / norm / norm)[None, :, None]
        # Last tile first: it is the likeliest to be still in the cache.
        step = part + (steps - 1 - part) // parts * parts
        while step >= 0:
            offsets, mask = _tile(step, channel, outer, channels, inner, OUTER, INNER)
            x = _read(v + offsets, mask)
            if grad is not None:
                x = _read(grad + offsets, mask) - x * overlap
            tl.store(result + offsets, x * gain, mask)
            step -= parts
    else:
        tl.store(partial_sums + part * channels + channel, total, exists)

"""The formats of weights that are rounded in groups, each group with a scale of its own.

A row of weights is a run of blocks, and a block is a few 32-bit lanes: its codes, and then one lane of scales. So rows
are packed for a tile like any other weights, and they mean the same on every CPU.
"""

from __future__ import annotations

from dataclasses import dataclass

BLOCK = 64  # weights
ZERO_BITS = 4
LEAST_MAGNITUDE = 1e-35  # a group of smaller numbers is taken for zeros, since its scale would have no inverse
# Without VNNI, x86 adds each pair of products in 16 bits. So beside int8 weights, a pair of inputs sums to at most 126
# steps, where one input may have 127. Rounding adds at most one, and equal inputs stay exact.
PAIR_MARGIN = 127 / 126
HEADROOM = 4  # inputs are divided by this first, which is exact, so that no pair's sum overflows


@dataclass(frozen=True)
class WeightFormat:
    name: str
    bits: int
    group: int  # the weights that share a scale. The inputs that they meet share one too.

    @property
    def has_zero_points(self) -> bool:
        return self.bits < 8

    @property
    def groups(self) -> int:
        """In a block."""
        return BLOCK // self.group

    @property
    def group_lanes(self) -> int:
        return self.group * self.bits // 32

    @property
    def block_lanes(self) -> int:
        return self.groups * self.group_lanes + 1

    def row_lanes(self, depth: int) -> int:
        return -(-depth // BLOCK) * self.block_lanes


# A weight is its signed byte times the block's float32 scale.
INT8 = WeightFormat("int8", 8, 64)
# A weight is (code - zero point) * scale. A lane's low nibbles are four codes, and its high nibbles the next four.
# Each group has half of the last lane: a float32's exponent and first four bits of fraction, above the zero point.
INT4 = WeightFormat("int4", 4, 32)
FORMATS = {each.name: each for each in (INT8, INT4)}

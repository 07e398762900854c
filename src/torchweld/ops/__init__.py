"""Operators with gradients, for eager mode and for compilers. See docs/operators.md."""

from ._weight_norm.arguments import norm_shape
from ._weight_norm.function import weight_norm
from ._weight_norm.parametrization import apply_weight_norm

__all__ = ["apply_weight_norm", "norm_shape", "weight_norm"]

"""Operators with gradients, for eager mode and for compilers. See docs/operators.md.

Importing this also makes torch's own MaxUnpool work in deterministic mode.
"""

from ._unpool.functions import max_unpool1d, max_unpool2d, max_unpool3d
from ._unpool.stock import route_stock_unpool as _route_stock_unpool
from ._weight_norm.arguments import norm_shape
from ._weight_norm.function import weight_norm
from ._weight_norm.parametrization import apply_weight_norm

__all__ = ["apply_weight_norm", "max_unpool1d", "max_unpool2d", "max_unpool3d", "norm_shape", "weight_norm"]

_route_stock_unpool()

"""Makes PyTorch models fast on CPUs in one line."""

from ._api import explain, optimize, refresh
from ._report import Report, Step

__all__ = ["Report", "Step", "explain", "optimize", "refresh"]

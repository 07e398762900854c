"""Plans of one trace share their weights and kernels, so choices among those go by a usual value of each size."""

from __future__ import annotations

from ..._ir.graph import Size
from ..._ir.sizes import SizeValues

# By the layer's rank: the size that a varying input is taken to have, and the least that the layer's result then is.
_USUAL_SIZES = {1: (48, 128), 2: (224, 7), 3: (32, 4)}


def usual_size(size: Size, rank: int) -> int:
    if isinstance(size, int):
        return size
    given, least = _USUAL_SIZES[rank]
    try:
        return max(SizeValues({symbol.name: given for symbol in size.free_symbols})(size), least)
    except ZeroDivisionError:
        return least

"""`contiguous` and `reshape` copy only if they must, which depends on sizes.

On symbolic sizes they copy whenever some size would need it. That is harmless until the model can tell a copy from an
alias: it writes to one and then reads the other, or hands both to its caller. The caller can also tell by the
strides of a reshape that it is handed.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from .errors import TraceFailed


class LayoutCopies:
    """Follows reads and writes by storage."""

    def __init__(self) -> None:
        self._clock = itertools.count()
        self._families: dict[Hashable, list[Hashable]] = {}  # a storage with its copies, under each of them
        self._copies: list[tuple[Hashable, tuple[int, ...], tuple[int, ...]]] = []  # with the source's geometry
        self._reshaped: dict[Hashable, tuple[int, ...]] = {}  # the shape that a copy was made for
        self._last_read: dict[Hashable, float] = defaultdict(int)
        self._first_write: dict[Hashable, int] = {}  # since it joined a family

    def note_copy(self, source: torch.Tensor, original: Hashable, copy: Hashable) -> None:
        if any(isinstance(size, torch.SymInt) for size in (*source.shape, *source.stride())):
            self._families[copy] = family = self._families.setdefault(original, [original])
            family.append(copy)
            self._copies.append((copy, tuple(source.shape), source.stride()))

    def note_reshape(self, copy: Hashable, shape: tuple[int, ...]) -> None:
        self._reshaped[copy] = shape

    def note_read(self, storage: Hashable) -> None:
        self._last_read[storage] = max(self._last_read[storage], next(self._clock))

    def note_write(self, storage: Hashable) -> None:
        if storage in self._families:
            self._first_write.setdefault(storage, next(self._clock))

    def note_visible(self, storage: Hashable) -> None:
        """The caller may read or write it at any later time."""
        self._last_read[storage] = math.inf

    def guard(self) -> None:
        """Limits the trace to the sizes at which eager makes each copy that matters."""
        for copy, shape, strides in self._copies:
            new_shape = self._reshaped.get(copy, shape)
            can_tell = any(itertools.starmap(self._can_tell, itertools.combinations(self._families[copy], 2)))
            shows_strides = copy in self._reshaped and self._last_read[copy] == math.inf
            may_be_view = (can_tell or shows_strides) and any(_coincidences(shape, strides, new_shape))
            if may_be_view and (can_tell or _is_strided_view(shape, strides, new_shape)):
                raise TraceFailed("at these sizes, a copy may be a view")

    def _can_tell(self, one: Hashable, other: Hashable) -> bool:
        reads, writes = self._last_read, self._first_write
        are_visible = reads[one] == reads[other] == math.inf
        return are_visible or writes.get(one, math.inf) < reads[other] or writes.get(other, math.inf) < reads[one]


def _coincidences(shape: tuple[int, ...], strides: tuple[int, ...], new_shape: tuple[int, ...]) -> list[bool]:
    """Whether a view will do depends on which axes are single, continue one another, or end where a new one does.

    Each answer becomes a guard.
    """
    conditions = [size <= 1 for size in shape]
    axes = [(size, stride) for size, stride in zip(shape, strides) if not statically_known_true(size <= 1)]
    conditions += [stride == 1 for _, stride in axes]
    conditions += [outer == size * stride for (_, outer), (size, stride) in itertools.permutations(axes, 2)]
    if new_shape is not shape:
        ends = (list(itertools.accumulate(sizes[:-1], operator.mul)) for sizes in (shape, new_shape))
        conditions += [old == new for old, new in itertools.product(*ends)]
    return [bool(condition) for condition in conditions if not statically_known_true(condition)]


def _is_strided_view(shape: tuple[int, ...], strides: tuple[int, ...], new_shape: tuple[int, ...]) -> bool:
    """Whether eager takes a view at the sizes at hand, and that has other strides than a copy."""
    shape, strides, new_shape = (tuple(map(optimization_hint, sizes)) for sizes in (shape, strides, new_shape))
    try:
        view = torch.empty_strided(shape, strides, device="meta").view(new_shape)
    except (RuntimeError, ValueError):
        return False
    return not view.is_contiguous()

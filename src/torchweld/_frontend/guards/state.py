"""The Python state that a capture has baked in. The capture holds only while this does."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..._capture.symbols import SYMBOLIC, FakeTensor
from . import tripwires
from .watches import Watch, change_of


class _QuickCheck:
    """Dicts that are seldom touched go on a tripwire. The other watches are asked one by one."""

    def __init__(self, watches: Collection[Watch], restless: set[int], instances: list[object]) -> None:
        self.wired = [each for each in watches if each.versioned is not None and id(each.versioned) not in restless]
        self.asked = [each for each in watches if each.versioned is None or id(each.versioned) in restless]
        self.dicts = list({id(each.versioned): each.versioned for each in self.wired}.values())
        self.wire = tripwires.on_objects(self.dicts, instances)  # type: ignore[arg-type]


class StateGuard:
    def __init__(self, watches: dict[Hashable, Watch], classes: dict[int, tuple[object, type]]) -> None:
        """`classes` has instances, each with its class."""
        self._watches, self._classes = watches, classes
        self._quick: _QuickCheck | None = None
        self._tripped: set[int] = set()
        self._restless: set[int] = set()
        self._failed: Watch | None = None  # at the last check, so it is likely to fail again

    def holds(self) -> bool:
        if self._failed is not None and not self._failed.holds():
            return False
        self._failed, quick = None, self._quick
        if quick is None or not quick.wire.is_intact():
            return self._holds_after_a_trip(quick)
        for watch in quick.asked:
            if not watch.holds():
                self._failed = watch
                return False
        return True

    def _holds_after_a_trip(self, tripped: _QuickCheck | None) -> bool:
        watches: Collection[Watch] = self._watches.values()
        if tripped:
            touched = {id(tripped.dicts[at]) for at in tripped.wire.changed(len(tripped.dicts))}
            watches = [each for each in tripped.wired if id(each.versioned) in touched] + tripped.asked
            # Setting the wire costs many checks, so a dict that trips it twice, as a script's globals do, comes off it.
            self._restless |= self._tripped & touched
            self._tripped |= touched
        instances = [instance for instance, _ in self._classes.values()]
        quick = (
            _QuickCheck(self._watches.values(), self._restless, instances) if tripwires.has_dict_versions() else None
        )
        if tripped and {id(tripped.dicts[at]) for at in tripped.wire.changed(len(tripped.dicts))} != touched:
            watches = self._watches.values()  # another thread has made a change before the new wire was set
        self._failed = next((watch for watch in watches if not watch.holds()), None)
        if self._failed is not None or any(type(instance) is not kind for instance, kind in self._classes.values()):
            return False
        self._quick = quick
        return True

    def change(self) -> str:
        """What has changed, if the guard does not hold."""
        return change_of(self._failed) if self._failed is not None else "an object's class"

    def joined(self, other: StateGuard) -> StateGuard:
        """Both must hold at present."""
        return StateGuard(self._watches | other._watches, self._classes | other._classes)

    def _changed(self) -> list[Watch]:
        return [] if self.holds() else [watch for watch in self._watches.values() if not watch.holds()]

    def remove_fakes(self) -> bool:
        """Undoes the writes of a traced call, and says if there were any. Other threads' writes hold no fakes."""
        written = [watch for watch in self._changed() if _has_fakes(list(watch.now().values()))]
        for watch in written:
            watch.restore()
        return bool(written)

    @contextmanager
    def as_recorded(self, but: Collection[int]) -> Iterator[None]:
        """Puts the recorded values back for a while, in all but the dicts of these ids."""
        changed = [watch for watch in self._changed() if id(watch.versioned) not in but]
        present = [watch.now() for watch in changed]
        try:
            for watch in changed:
                watch.restore()
            yield
        finally:
            for watch in present:
                watch.restore()


def _has_fakes(tree: Any) -> bool:
    leaves = pytree.tree_leaves(tree)
    numbers = (part for leaf in leaves for part in (leaf if type(leaf) is torch.Size else (leaf,)))
    return any(isinstance(leaf, (FakeTensor, *SYMBOLIC)) for leaf in numbers)

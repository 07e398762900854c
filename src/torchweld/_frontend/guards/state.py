"""The Python state that a capture has baked in. The capture holds only while this does."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch

from ..._capture.symbols import SYMBOLIC, FakeTensor
from ..._torch import pytree
from . import equal_lists, tripwires
from .watches import Items, Names, Watch, change_of, describe_change

_FIRST_REST = 32  # checks, after which the restless dicts are tried on the wire again


class _QuickCheck:
    """Dicts that are seldom touched go on a tripwire. Lists are compared all at once, and the rest one by one."""

    def __init__(self, watches: Collection[Watch], restless: set[int], instances: list[object]) -> None:
        wired = {id(each.versioned): each.versioned for each in watches if each.versioned is not None}
        self.dicts = [items for key, items in wired.items() if key not in restless]
        self.has_restless = bool(restless)
        self.wire = tripwires.on_objects(self.dicts, instances)
        self.unwired = [each for each in watches if each.versioned is None or id(each.versioned) in restless]
        self.others = [each for each in self.unwired if not _is_on_list(each)]
        self.lists = [each.container for each in self.unwired if isinstance(each, Items) and _is_on_list(each)]
        seen = [each.values() for each in self.unwired if _is_on_list(each)]
        self._lengths, self._items = list(map(len, seen)), list(itertools.chain(*seen))

    def has_same_lists(self) -> bool:
        items = itertools.chain.from_iterable(self.lists)
        return list(map(len, self.lists)) == self._lengths and all(map(operator.is_, items, self._items))

    def touched(self) -> set[int]:
        return {id(self.dicts[at]) for at in self.wire.changed(len(self.dicts))}

    def suspects(self, watches: Iterable[Watch], touched: set[int]) -> list[Watch]:
        """The others still hold, if they did when the wire was set."""
        untouched = set(map(id, self.dicts)) - touched
        return [each for each in watches if id(each.versioned) not in untouched]


def _is_on_list(watch: Watch) -> bool:
    return type(watch) is Items and type(watch.container) is list


class StateGuard:
    def __init__(self, watches: dict[Hashable, Watch], classes: dict[int, tuple[object, type]]) -> None:
        """`classes` has instances, each with its class."""
        self._watches, self._classes = watches, classes
        self._quick: _QuickCheck | None = None
        self._tripped: set[int] = set()
        self._restless: set[int] = set()
        self._rest = self._rest_left = _FIRST_REST
        self._failed: Watch | None = None  # at the last check, so it is likely to fail again
        self._list_holders: list[Hashable] | None = None  # the keys of the watches that saw a list

    def holds(self) -> bool:
        if self._failed is not None and not self._failed.holds():
            return False
        self._failed, quick = None, self._quick
        if quick is None or not quick.wire.is_intact() or (quick.has_restless and self._has_rested()):
            return self._holds_after_a_trip(quick)
        for watch in quick.others if not quick.lists or quick.has_same_lists() else quick.unwired:
            if not watch.holds():
                self._failed = watch
                return False
        return True

    def _has_rested(self) -> bool:
        """A few switches between training and evaluation must not keep every module off the wire for good."""
        self._rest_left -= 1
        if self._rest_left > 0:
            return False
        self._rest = self._rest_left = 2 * self._rest
        self._tripped, self._restless = set(), set()
        return True

    def _holds_after_a_trip(self, tripped: _QuickCheck | None) -> bool:
        watches: Collection[Watch] = self._watches.values()
        if tripped:
            touched = tripped.touched()
            watches = tripped.suspects(watches, touched)
            # Setting the wire costs many checks, so a dict that trips it twice, as a script's globals do, comes off it.
            self._restless = self._restless | (self._tripped & touched)
            self._tripped = self._tripped | touched
        instances = [instance for instance, _ in self._classes.values()]
        quick = (
            _QuickCheck(self._watches.values(), self._restless, instances) if tripwires.has_dict_versions() else None
        )
        if tripped and tripped.touched() != touched:
            watches = self._watches.values()  # another thread has made a change before the new wire was set
        self._failed = failed = next((watch for watch in watches if not watch.holds()), None)
        if failed is not None or any(type(instance) is not kind for instance, kind in self._classes.values()):
            return False
        self._quick = quick
        return True

    def moved_to_equal_lists(self) -> StateGuard | None:
        """After `holds` has failed: a guard that does hold, if the only change is that equal lists replaced others."""
        failed = self._failed
        if not isinstance(failed, Names) or not failed.has_an_equal_list():
            return None
        if self._list_holders is None:
            self._list_holders = equal_lists.holders_among(self._watches)
        watches = equal_lists.moved(self._watches, self._list_holders)
        if watches is None:
            return None
        guard = StateGuard(watches, self._classes)
        guard._list_holders = self._list_holders
        if guard._holds_after_a_trip(self._quick):
            return guard
        if guard._failed in self._watches.values():  # the next miss is found sooner there
            self._failed = guard._failed
        return None

    def change(self) -> str:
        """What has changed, if the guard does not hold."""
        return change_of(self._failed) if self._failed is not None else "an object's class"

    def describe_change(self) -> str:
        return describe_change(self._failed) if self._failed is not None else "an object's class has changed"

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


def _has_fakes(tree: object) -> bool:
    leaves = pytree.tree_leaves(tree)
    numbers = (part for leaf in leaves for part in (leaf if type(leaf) is torch.Size else (leaf,)))
    return any(isinstance(leaf, (FakeTensor, *SYMBOLIC)) for leaf in numbers)

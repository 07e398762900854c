"""Moves watches from lists to the lists that have taken their places, where they expect the same items."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .watches import Items, Names, Watch


class _Successor(NamedTuple):
    """The key of a watch that was moved."""

    list_id: int


def holders_among(watches: Mapping[Hashable, Watch]) -> list[Hashable]:
    """The keys of the watches that saw a list."""
    return [key for key, watch in watches.items() if not isinstance(key, _Successor) and _lists_in(watch.values())]


def moved(watches: Mapping[Hashable, Watch], holders: Sequence[Hashable]) -> dict[Hashable, Watch] | None:
    """None unless the same places share a list as before, since code can tell that."""
    before = {key: watches[key] for key in holders}
    now = {key: watch.on_present_lists() if isinstance(watch, Names) else watch for key, watch in before.items()}
    old, new = (_lists_in(value for watch in each.values() for value in watch.values()) for each in (before, now))
    pairs = set(zip(map(id, old), map(id, new), strict=True))
    if not len(pairs) == len(set(map(id, old))) == len(set(map(id, new))):
        return None
    successors = {id(one): other for one, other in zip(old, new) if one is not other}
    on_old = {id(watch.container): watch for watch in watches.values() if isinstance(watch, Items)}
    if not successors.keys() <= on_old.keys():
        return None
    # The capture's own lists stay watched, since a later trace may read them.
    kept = {
        key: watch for key, watch in watches.items() if not isinstance(key, _Successor) or key.list_id not in successors
    }
    return kept | now | {_Successor(id(other)): on_old[key].moved_to(other) for key, other in successors.items()}


def _lists_in(values: Iterable[object]) -> list[object]:
    """Those in tuples too, which have no watch of their own."""
    found: list[object] = []
    for value in values:
        if type(value) is list:
            found.append(value)
        elif issubclass(type(value), tuple):
            found += _lists_in(tuple.__iter__(value))  # type: ignore[arg-type]
    return found

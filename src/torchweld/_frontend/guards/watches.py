"""The pieces of Python state that a guard checks. Each remembers what it first saw, and can put that back."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Sequence, Set
from typing import Any, Protocol

from ..._capture.patches import ABSENT, unpatched
from ..._capture.trace import PLAIN_TYPES
from .. import hooks
from ..changes import has_changed, text_of


class Watch(Protocol):
    label: str  # what a user would call the place

    @property
    def versioned(self) -> dict[Any, Any] | None:
        """A dict whose version moves at any change that matters."""

    def holds(self) -> bool: ...

    def now(self) -> Watch:
        """A watch on the same place, as it is at present."""

    def restore(self) -> None: ...

    def values(self) -> Collection[Any]:
        """What it saw."""


def is_same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return are_same(now, before)
    return isinstance(now, PLAIN_TYPES) and repr(now) == repr(before)


def are_same(now: Collection[object], before: Collection[object]) -> bool:
    return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(is_same, now, before)))


class Names:
    """Some of the names in a namespace, or with `names=None` all of them. One that is absent must stay so."""

    def __init__(
        self,
        label: str,
        owner: object,
        items: dict[Any, Any],
        names: Set[Any] | None,
        ignored: Set[Any],
        seen: dict[Any, Any],
    ) -> None:
        self.label, self.owner, self.versioned, self.names, self._ignored = label, owner, items, names, ignored
        self._seen = self._chosen(seen)
        self._suspect: object = ABSENT  # a name that had changed at the last check

    def _chosen(self, items: dict[Any, Any]) -> dict[Any, Any]:
        names = set(dict.keys(items)) if self.names is None else dict.keys(items) & self.names
        chosen = {name: unpatched(dict.get(items, name, ABSENT)) for name in names - self._ignored}
        return {name: value for name, value in chosen.items() if value is not ABSENT}

    def changed(self) -> list[Any]:
        """An equal list in another's place comes last, as it may be no change at all."""
        now, seen = self._chosen(self.versioned), self._seen
        names = [
            name for name in now.keys() | seen.keys() if not is_same(now.get(name, ABSENT), seen.get(name, ABSENT))
        ]
        return sorted(names, key=lambda name: (self._is_equal_list(name), str(name)))

    def holds(self) -> bool:
        if self._suspect is not ABSENT and not is_same(*self.then_and_now(self._suspect)):
            return False
        self._suspect = suspect = next(iter(self.changed()), ABSENT)
        return suspect is ABSENT

    def then_and_now(self, name: object) -> tuple[object, object]:
        return self._seen.get(name, ABSENT), unpatched(dict.get(self.versioned, name, ABSENT))

    def has_an_equal_list(self) -> bool:
        """Whether the change that the last check found is an equal list in the place of another."""
        return self._is_equal_list(self._suspect)

    def _is_equal_list(self, name: object) -> bool:
        before, now = self.then_and_now(name)
        return type(now) is list and type(before) is list and are_same(now, before)

    def on_present_lists(self) -> Names:
        """This watch, but where a list has replaced a list, it expects the new one."""
        moved = copy.copy(self)
        present = {name: self.versioned.get(name) for name, value in self._seen.items() if type(value) is list}
        moved._seen = self._seen | {name: value for name, value in present.items() if type(value) is list}
        return moved

    def now(self) -> Names:
        return Names(self.label, self.owner, self.versioned, self.names, self._ignored, self.versioned)

    def restore(self) -> None:
        for name in self.changed():
            value = self._seen.get(name, ABSENT)
            if isinstance(self.owner, type):  # which caches its look-ups
                delattr(self.owner, name) if value is ABSENT else setattr(self.owner, name, value)
            elif value is ABSENT:
                del self.versioned[name]
            else:
                self.versioned[name] = value

    def values(self) -> Collection[Any]:
        return self._seen.values()


class Items:
    """All that a list, a set or a deque holds, in order."""

    versioned: dict[Any, Any] | None = None

    def __init__(self, label: str, container: Any, kind: Any) -> None:
        """`kind` is the container's built-in class, whose methods a subclass may have overridden."""
        self.label, self.container, self.kind = label, container, kind
        self._seen = self._present()

    def _present(self) -> list[Any]:
        return list(self.kind.__iter__(self.container))

    def holds(self) -> bool:
        return are_same(self._present(), self._seen)

    def moved_to(self, container: object) -> Items:
        """A watch that expects the same items in another container."""
        moved = copy.copy(self)
        moved.container = container
        return moved

    def now(self) -> Items:
        return type(self)(self.label, self.container, self.kind)

    def restore(self) -> None:
        self.kind.clear(self.container)
        (self.kind.update if self.kind is set else self.kind.extend)(self.container, self._seen)

    def values(self) -> Collection[Any]:
        return self._seen


class Entries(Items):
    """All of a dict's keys and values, in order."""

    def __init__(self, label: str, container: Any, kind: Any) -> None:
        super().__init__(label, container, kind)
        # An OrderedDict's version does not count `move_to_end`.
        self.versioned = container if kind is dict or len(self._seen) <= 2 else None

    def _present(self) -> list[Any]:
        return [part for entry in list(self.kind.items(self.container)) for part in entry]

    def restore(self) -> None:
        self.kind.clear(self.container)
        for key, value in zip(self._seen[::2], self._seen[1::2]):
            self.kind.__setitem__(self.container, key, value)


class Hooks(Entries):
    """A table of hooks, but for those that a library installs by itself."""

    def _present(self) -> list[Any]:
        return [
            part for entry in list(self.container.items()) if not hooks.is_own_to_library(entry[1]) for part in entry
        ]


class Value:
    """One value that lives in no dict, such as a closure's variable or an array's bytes."""

    versioned = None

    def __init__(
        self,
        label: str,
        read: Callable[[], Any],
        write: Callable[[Any], Any],
        same: Callable[[Any, Any], bool] = is_same,
    ) -> None:
        self.label, self._read, self._write, self._same = label, read, write, same
        self._seen = read()

    def holds(self) -> bool:
        now = self._read()
        return now is self._seen or self._same(now, self._seen)

    def now(self) -> Value:
        return Value(self.label, self._read, self._write, self._same)

    def restore(self) -> None:
        self._write(self._seen)

    def values(self) -> Collection[Any]:
        return (self._seen,)


def attribute(label: str, owner: object, name: str) -> Value:
    """It goes past any Python code of the owner's."""

    def read() -> Any:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):  # the second for an empty cell
            return ABSENT

    def write(value: object) -> None:
        object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)

    return Value(label, read, write)


def is_plain(watch: Watch) -> bool:
    """Whether it is on attributes, a list or a dict."""
    return isinstance(watch, (Names, Entries)) or (isinstance(watch, Items) and watch.kind is list)


def change_of(watch: Watch) -> str:
    """The place that has changed."""
    names = watch.changed() if isinstance(watch, Names) else ()
    return ".".join(filter(None, (watch.label, *map(str, names[:1]))))


def describe_change(watch: Watch) -> str:
    """The place that has changed, with its old and new values if they are short."""
    place, before, now = change_of(watch), list(watch.values()), list(watch.now().values())
    values: Sequence[object] = before, now
    if isinstance(watch, Names):
        values = watch.then_and_now(next(iter(watch.changed()), ABSENT))
    elif isinstance(watch, Value):
        values = *before, *now
    elif isinstance(watch, Entries):
        old, new = (dict(zip(parts[::2], parts[1::2])) for parts in (before, now))
        keys = [key for key in old | new if not is_same(old.get(key, ABSENT), new.get(key, ABSENT))]
        if not keys or isinstance(watch, Hooks) or not text_of(keys[0]):
            return f"{place} has changed"
        place, values = f"{place}[{text_of(keys[0])}]", (old.get(keys[0], ABSENT), new.get(keys[0], ABSENT))
    return has_changed(place, *map(text_of, values))

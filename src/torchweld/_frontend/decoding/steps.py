"""Runs the calls that append to one cache. After the first, none has to take the cache apart."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from ..._backends.planner import is_dense
from ..._capture.trace import Output
from ..._ir.graph import Input
from ..._ir.sizes import SizeValues
from ..._plan.running import run_plan
from ..capture_table import Capture
from ..compiled import Compiled
from ..io import caches
from ..io.arguments import Arguments
from ..variant import Variant
from .appender import Appender
from .graph import with_numbers
from .room import Room

NOT_RUN = object()
_geometry_of = operator.methodcaller("stride"), operator.attrgetter("shape"), Tensor.const_data_ptr  # type: ignore[attr-defined]


class Decoding:
    """The calls of one kind on one cache, while nothing else changes the cache. It does not keep the cache alive."""

    def __init__(self, capture: Capture, variant: Variant, given: Arguments, name: str) -> None:
        assert isinstance(capture.call, Compiled) and isinstance(variant.appender, Appender)
        self.name, self._capture, self._compiled, self._variant = name, capture, capture.call, variant
        self._appender: Appender = variant.appender
        appending, others = self._appender.appending, without_cache(given.args, given.kwargs, name)
        self._key, self._count = others.key, len(appending.sources)
        places = {id(value): at for at, value in enumerate(given.inputs) if isinstance(value, Tensor)}
        self._given_at = [appending.sources.index(places[id(each)]) for each in others.inputs]
        self._parts = list(given.containers[1:])
        self._tables: list[Any] = [each if type(each) in (list, dict) else vars(each) for each in given.containers]
        self._dicts = [each for each in self._tables if type(each) is dict]
        self._lists = [each for each in self._tables if type(each) is list]
        appended = {field for group in appending.groups for field in group.fields}
        fields = [field for field in self._appender.fields if field not in appended]
        self._read = [(appending.sources.index(field.before), field) for field in fields]
        self._written = [field for field in fields if not _is_passed_on(variant.trace.outputs[field.after], field)]
        self._slots = [
            ([self._tables[field.container] for field in group.fields], [field.key for field in group.fields])
            for group in appending.groups
        ]
        self._rooms: list[Room] = []
        self._kind: Hashable = None
        self._held: list[object] = []  # so that the ids that were seen stay theirs
        self._seen: list[object] = []
        self._note_cache()

    def _cached(self) -> list[list[Tensor]]:
        return [list(map(operator.getitem, tables, keys)) for tables, keys in self._slots]

    def _contents(self) -> list[object]:
        return [*chain.from_iterable(map(dict.values, self._dicts)), *chain.from_iterable(self._lists)]

    def _outline(self, contents: list[object]) -> list[object]:
        return [*map(id, contents), *chain.from_iterable(self._dicts), *map(len, self._tables), *map(type, self._parts)]

    def _geometry(self) -> list[object]:
        return [list(map(read, tensors)) for tensors in self._cached() for read in _geometry_of]

    def _note_cache(self) -> None:
        """Tensors are held weakly. When the cache lets go of one, the rooms go too."""
        contents, forget = self._contents(), functools.partial(_clear, self._rooms, self._seen)
        self._held = [weakref.ref(each, forget) if type(each) is Tensor else each for each in contents]
        self._seen[:] = self._outline(contents), self._geometry()

    def _is_as_left(self, cache: object) -> bool:
        is_same = vars(cache) is self._tables[0] and self._seen[:1] == [self._outline(self._contents())]
        return is_same and self._seen[1:] == [self._geometry()]

    def step(self, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        """The call's result, or NOT_RUN if it needs the general way. Raises RunInEager, with the cache as it was."""
        capture, compiled, cache = self._capture, self._compiled, kwargs[self.name]
        is_in_use = self._variant.appender is self._appender and capture.call is compiled
        if not is_in_use or self._variant.mismatch or not self._is_as_left(cache):
            return NOT_RUN
        others = without_cache(args, kwargs, self.name)
        is_known = not capture.known_tensors.isdisjoint(map(id, others.inputs))
        if others.key != self._key or is_known or not capture.guard.holds():
            return NOT_RUN
        inputs = self._inputs(others.inputs)
        sizes = self._admit(inputs)
        if sizes is None or not compiled.is_ready(self._appender.variant, inputs, capture.state):
            return NOT_RUN
        leaves = self._run(inputs, sizes)
        known = dict(enumerate((cache, *self._parts)))
        change = self._appender.change
        return change.builder([caches.build(form, leaves, known) for form in change.results])

    def _inputs(self, given: Sequence[Input]) -> list[Input]:
        """Each group's first tensor stands for it. The last input is left open."""
        inputs: list[Input] = [0] * (self._count + 1)
        for at, value in zip(self._given_at, given):
            inputs[at] = value
        for at, field in self._read:
            inputs[at] = self._tables[field.container][field.key]
        for group, (tables, keys) in zip(self._appender.appending.groups, self._slots):
            inputs[group.position] = tables[0][keys[0]]
        return inputs

    def _admit(self, inputs: list[Any]) -> SizeValues | None:
        appending = self._appender.appending
        growing = [group.position for group in appending.groups]
        others = [value for at, value in enumerate(inputs) if at not in growing]
        kind = self._compiled.key_of(others, self._capture.state).kind(others)
        self._kind = self._kind or kind
        has_gaps = any(type(x) is not int and not is_dense(x.shape, x.stride()) for x in others)
        sizes = None if kind != self._kind or has_gaps else appending.trace.guard.admit(inputs)
        if sizes is None:
            return None
        inputs[-1], sizes = with_numbers(appending, sizes)
        return sizes

    def _run(self, inputs: list[Any], sizes: SizeValues) -> list[Any]:
        groups, twin = self._appender.appending.groups, self._appender.variant
        if not self._rooms:
            self._rooms += list(map(Room, self._cached()))
        try:
            # With the cache's own views gone, a room can tell whether anything else has one.
            self._held = []
            for group, (tables, keys) in zip(groups, self._slots):
                inputs[group.position] = None
                _assign(tables, keys, [None] * len(keys))
            for group, room in zip(groups, self._rooms):
                inputs[group.position] = room.with_space(sizes(group.length))
            values = twin.values_of(inputs, self._capture.state)
            plan = twin.executable.keep("the latest", twin.executable.reshape(values, sizes))
            if plan.fallback:
                self._compiled.strict_mode.permit_fallback(plan.fallback)
            leaves = run_plan(twin.trace, plan, values)
            for group, room in zip(groups, self._rooms):
                room.commit(sizes(group.length), sizes(group.kept))
            for field in self._written:
                self._tables[field.container][field.key] = leaves[field.after]
            return leaves
        finally:
            for room, (tables, keys) in zip(self._rooms, self._slots):
                _assign(tables, keys, room.tensors())
            self._note_cache()


def _clear(rooms: list[Room], seen: list[object], _: object) -> None:
    rooms.clear()
    seen.clear()


def _assign(tables: Sequence[Any], keys: Sequence[object], values: Sequence[object]) -> None:
    for table, key, value in zip(tables, keys, values):
        table[key] = value


def _is_passed_on(leaf: object, field: caches.Field) -> bool:
    return isinstance(leaf, Output) and (leaf.position, leaf.is_result, leaf.view) == (field.before, False, None)


def without_cache(args: Sequence[object], kwargs: dict[str, object], name: str) -> Arguments:
    return Arguments(args, {**kwargs, name: None})

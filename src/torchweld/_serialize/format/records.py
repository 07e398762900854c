"""Stand-ins for the classes of a model's results, which a loaded model does not have."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from ..._torch import pytree


class Record(OrderedDict[str, Any]):
    """For a dataclass or a `ModelOutput`. Read by key, attribute or index. An absent field's attribute is None."""

    def __init__(self, items: Iterable[tuple[str, Any]] = (), name: str = "Record", absent: Sequence[str] = ()) -> None:
        super().__init__(items)
        vars(self).update(_name=name, _absent=tuple(absent))

    def __getattr__(self, field: str) -> Any:
        if field in self or field in vars(self).get("_absent", ()):
            return self.get(field)
        raise AttributeError(f"{vars(self).get('_name')} has no field {field!r}")

    def __setattr__(self, field: str, value: object) -> None:
        self[field] = value

    def __getitem__(self, key: str | int) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.__getitem__(self, key) for key in self)

    def __reduce__(self) -> tuple[object, ...]:
        return Record, (list(self.items()), self._name, self._absent)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{field}={value!r}' for field, value in self.items())})"


class Row(tuple[Any, ...]):
    """For a named tuple. `collections.namedtuple` would compile the file's names as source."""

    _name: str
    _fields: tuple[str, ...]

    def __new__(cls, values: Iterable[object], name: str, fields: Sequence[str]) -> Row:
        row = super().__new__(cls, values)
        row._name, row._fields = name, tuple(fields)
        return row

    def __getattr__(self, field: str) -> Any:
        if field not in self._fields:
            raise AttributeError(f"{self._name} has no field {field!r}")
        return self[self._fields.index(field)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self))

    def __reduce__(self) -> tuple[object, ...]:
        return Row, (tuple(self), self._name, self._fields)

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{field}={value!r}' for field, value in self._asdict().items())})"


@functools.cache
def register_with_torch() -> None:
    """At the first load, since importing torchweld changes nothing in torch."""
    pytree.register_pytree_node(
        Record,
        lambda record: (list(record.values()), (tuple(record), record._name, record._absent)),
        lambda values, context: Record(zip(context[0], values), *context[1:]),
    )
    pytree.register_pytree_node(
        Row, lambda row: (list(row), (row._name, row._fields)), lambda values, context: Row(values, *context)
    )

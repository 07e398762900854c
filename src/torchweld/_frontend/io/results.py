"""Puts a call's results into the model's own structure. pytree's general way takes longer than a small model."""

from __future__ import annotations

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._torch import pytree

Builder = Callable[[Sequence[Any]], Any]


def builder_of(structure: pytree.TreeSpec, first: int = 0) -> Builder:
    """A function of the leaves, of which the structure's own start at `first`."""
    if structure.is_leaf():
        return operator.itemgetter(first)
    kind, keys = structure.type, structure.context
    if kind not in (tuple, list, dict) and not _is_plain_record(structure):
        stop = first + structure.num_leaves
        if all(child.is_leaf() for child in structure.children()):
            unflatten = pytree.SUPPORTED_NODES[kind].unflatten_fn
            return lambda leaves: unflatten(list(leaves[first:stop]), keys)
        return lambda leaves: pytree.tree_unflatten(leaves[first:stop], structure)
    parts = []
    for child in structure.children():
        parts.append(builder_of(child, first))
        first += child.num_leaves
    if kind in (tuple, list):
        return lambda leaves: kind([part(leaves) for part in parts])
    if kind is dict:
        return lambda leaves: {key: part(leaves) for key, part in zip(keys, parts)}
    return partial(_record, kind, dict.fromkeys(field.name for field in dataclasses.fields(kind)), keys, parts)


def _is_plain_record(structure: pytree.TreeSpec) -> bool:
    """One of transformers' own outputs, whose constructor only checks the fields and lists those that are set."""
    kind = structure.type
    if not (dataclasses.is_dataclass(kind) and kind.__module__.startswith("transformers.")):
        return False
    if getattr(getattr(kind, "__post_init__", None), "__qualname__", "") != "ModelOutput.__post_init__":
        return False
    fields = dataclasses.fields(kind)
    in_order = [field.name for field in fields if field.name in structure.context] == structure.context
    starts_with_leaf = structure.num_children > 0 and structure.child(0).is_leaf()
    return in_order and starts_with_leaf and all(field.default is None for field in fields[1:])


def _record(kind: Any, unset: dict[str, None], keys: list[str], parts: list[Builder], leaves: Sequence[Any]) -> Any:
    record = OrderedDict.__new__(kind)
    attributes = vars(record)
    attributes.update(unset)
    for key, part in zip(keys, parts):
        attributes[key] = value = part(leaves)
        if value is not None:
            OrderedDict.__setitem__(record, key, value)
    return record

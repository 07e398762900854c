"""A call's arguments, split into the tensors that a graph takes and all else, which it bakes in."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ..._backends.constants import RunInEager
from ..._capture.adapters import is_in_host_memory
from ..._capture.errors import NeedsPython, Uncapturable
from ..._capture.trace import PLAIN_TYPES
from . import caches

_SIMPLE = frozenset({torch.Tensor, type(None), bool, int, float, str})
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Slot(NamedTuple):
    """Stands for the tensor at this position."""

    position: int


class CacheSlot(NamedTuple):
    form: caches.Form


class Template(NamedTuple):
    structure: Any  # a TreeSpec, or for flat arguments the keywords
    leaves: list[Any]
    cached: frozenset[int] = frozenset()  # the positions of the tensors and ints that caches hold

    def fill(
        self, tensors: Sequence[Any], containers: dict[int, Any] | None = None
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The parts of the caches that it makes go into `containers`."""
        made = {} if containers is None else containers
        leaves = [
            tensors[leaf.position]
            if type(leaf) is Slot
            else caches.build(leaf.form, tensors, made)
            if type(leaf) is CacheSlot
            else leaf
            for leaf in self.leaves
        ]
        if not isinstance(self.structure, tuple):
            return pytree.tree_unflatten(leaves, self.structure)
        positional = len(leaves) - len(self.structure)
        return leaves[:positional], dict(zip(self.structure, leaves[positional:]))


def check_tensor(tensor: torch.Tensor) -> None:
    plain = (
        type(tensor) in _PLAIN_TENSORS
        and (tensor.is_cpu or is_in_host_memory(tensor))
        and tensor.layout is torch.strided
    )
    if not plain or tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj():
        raise RunInEager("an argument is not a plain, dense CPU tensor")


def split_simple(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], Hashable]:
    """The tensors and the key that `split` gives, sooner. The key is None unless the arguments are flat and plain."""
    tensors: list[torch.Tensor] = []
    key: list[Any] = [tuple(kwargs)]
    for leaf in (*args, *kwargs.values()):
        kind = type(leaf)
        if kind is torch.Tensor:
            for earlier in tensors:
                if earlier is leaf:
                    return [], None
            check_tensor(leaf)
            key.append((len(tensors), *leaf.__dict__) if leaf.__dict__ else len(tensors))
            tensors.append(leaf)
        elif kind in _SIMPLE:
            key.append(repr(leaf))
        else:
            return [], None
    return tensors, tuple(key)


def split(
    args: Sequence[Any], kwargs: dict[str, Any], containers: list[Any] | None = None
) -> tuple[list[Any], Template, Hashable]:
    """The tensors, each once; how to put the arguments together again; and a key for all but their values.

    Caches are taken apart only if there is a list for their `containers`. Their ints are then among the tensors.
    """
    leaves: list[Any] = [*args, *kwargs.values()]
    structure: Any = tuple(kwargs)
    if not all(kind in _SIMPLE or caches.is_cache(kind) for kind in map(type, leaves)):
        leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=caches.is_leaf)
    contents, cached = caches.Contents(), set[int]()
    key: list[Any] = [structure if isinstance(structure, tuple) else _key_of(structure)]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaves[index] = slot = Slot(contents.describe(leaf))
            key.append((slot.position, *vars(leaf)) if vars(leaf) else slot.position)
        elif isinstance(leaf, PLAIN_TYPES):
            key.append(repr(leaf))  # which tells 1 from 1.0 and True, and makes NaN equal to itself
        elif containers is not None and caches.is_cache(type(leaf)):  # type: ignore[arg-type]
            first = len(contents.values)
            key.append(contents.describe(leaf))
            leaves[index] = CacheSlot(key[-1])
            cached.update(range(first, len(contents.values)))
        else:
            # A module that takes a tokenizer's output only unpacks it for a submodule, which is compiled whole.
            reason = NeedsPython if isinstance(leaf, Mapping) else Uncapturable
            raise reason(f"an argument is an object of type {type(leaf).__name__}")
    for position in contents.positions.values():
        check_tensor(contents.values[position])
    if containers is not None:
        containers += contents.containers
    return contents.values, Template(structure, leaves, frozenset(cached)), tuple(key)


def _key_of(structure: pytree.TreeSpec) -> Hashable:
    if structure.is_leaf():
        return None
    return structure.type, repr(structure.context), *map(_key_of, structure.children())

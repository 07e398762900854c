"""A call's arguments, split into the tensors that a graph takes and all else, which it bakes in."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._backends.constants import RunInEager
from ..._capture.adapters import is_in_host_memory
from ..._capture.errors import NeedsPython, Uncapturable
from ..._capture.trace import PLAIN_TYPES
from ..._ir.graph import Input
from ..._torch import pytree
from ..changes import text_of
from ..guards.watches import are_same
from . import caches

_PLAIN = frozenset({type(None), bool, int, float, str})
_SIMPLE = _PLAIN | {torch.Tensor}
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Slot(NamedTuple):
    """Stands for the tensor at this position."""

    position: int


class CacheSlot(NamedTuple):
    form: caches.Form


class Template(NamedTuple):
    structure: pytree.TreeSpec | tuple[str, ...]  # for flat arguments, the keywords
    leaves: list[object]
    cached: frozenset[int] = frozenset()  # the positions of the tensors and ints that caches hold

    def fill(
        self, tensors: Sequence[object], containers: dict[int, object] | None = None
    ) -> tuple[Sequence[object], dict[str, object]]:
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


class Flat(NamedTuple):
    """The leaves of some arguments at one moment."""

    leaves: list[object]
    structure: pytree.TreeSpec | tuple[str, ...]  # as in a Template

    @staticmethod
    def of(args: Sequence[object], kwargs: dict[str, object]) -> Flat:
        leaves = [*args, *kwargs.values()]
        if all(kind in _SIMPLE or caches.is_cache(kind) for kind in map(type, leaves)):
            return Flat(leaves, tuple(kwargs))
        return Flat(*pytree.tree_flatten((args, kwargs), is_leaf=caches.is_leaf))

    def matches(self, other: Flat) -> bool:
        return self.structure == other.structure and are_same(self.leaves, other.leaves)


class Arguments:
    """One call's arguments, taken apart. Raises RunInEager or NeedsPython for those that Dynamo cannot take either."""

    inputs: list[Input]  # the tensors, each once, and the ints that caches hold
    key: Hashable  # for all but the inputs' values
    containers: Sequence[object] = ()  # the parts of the caches
    reason = ""  # why no graph can take these arguments

    def __init__(self, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.args, self.kwargs = args, kwargs
        # For flat and plain arguments, this gives the same as `_split`, and sooner.
        inputs: list[Input] = []
        ids: set[int] = set()
        key: list[Hashable] = [tuple(kwargs)]
        for leaf in (*args, *kwargs.values()):
            if type(leaf) is torch.Tensor and id(leaf) not in ids:
                check_tensor(leaf)
                key.append((len(ids), *leaf.__dict__) if leaf.__dict__ else len(ids))
                ids.add(id(leaf))
                inputs.append(leaf)
            elif type(leaf) in _PLAIN:
                key.append(repr(leaf))
            else:
                self.template = self._split()
                return
        self.inputs, self.key = inputs, tuple(key)

    @functools.cached_property
    def flat(self) -> Flat:
        return Flat.of(self.args, self.kwargs)

    @functools.cached_property
    def template(self) -> Template:
        return self._split()

    def _split(self) -> Template:
        try:
            return self._split_leaves(list(self.flat.leaves), self.flat.structure)
        except NeedsPython:
            raise
        except Uncapturable as error:
            self.inputs, self.key, self.reason = [], str(error), str(error)
            return Template((), [])

    def _split_leaves(self, leaves: list[object], structure: pytree.TreeSpec | tuple[str, ...]) -> Template:
        contents, cached = caches.Contents(), set[int]()
        key: list[Hashable] = [structure if isinstance(structure, tuple) else _key_of(structure)]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[index] = slot = Slot(contents.describe(leaf))
                key.append((slot.position, *vars(leaf)) if vars(leaf) else slot.position)
            elif isinstance(leaf, PLAIN_TYPES):
                key.append(repr(leaf))  # which tells 1 from 1.0 and True, and makes NaN equal to itself
            elif caches.is_cache(type(leaf)):  # type: ignore[arg-type]
                first = len(contents.values)
                key.append(form := contents.describe(leaf))
                leaves[index] = CacheSlot(form)
                cached.update(range(first, len(contents.values)))
            else:
                # A module that takes a tokenizer's output only unpacks it for a submodule, which is compiled whole.
                reason = NeedsPython if isinstance(leaf, Mapping) else Uncapturable
                raise reason(f"an argument is an object of type {type(leaf).__name__}")
        for position in contents.positions.values():
            check_tensor(contents.values[position])
        self.inputs, self.key, self.containers = contents.values, tuple(key), contents.containers
        return Template(structure, leaves, frozenset(cached))

    def are_unchanged(self) -> bool:
        """Whether the lists and dicts among them still hold what they held when `flat` was first read."""
        return self.flat.matches(Flat.of(self.args, self.kwargs))

    def texts(self) -> dict[str, str]:
        """Each argument's name and value, for the log."""
        named = (*enumerate(self.args), *self.kwargs.items())
        return {f"argument {name}": self._text_of(value) for name, value in named}

    def _text_of(self, value: object) -> str:
        if isinstance(value, torch.Tensor):
            return "a tensor"
        if caches.is_cache(type(value)) and not self.reason:  # type: ignore[arg-type]
            return repr(caches.Contents().describe(value))
        leaves, structure = pytree.tree_flatten(value, is_leaf=caches.is_leaf)
        if structure.is_leaf():
            return text_of(value) or f"an object of type {type(value).__name__}"
        return text_of(value) or f"{type(value).__name__}({', '.join(map(self._text_of, leaves))})"


def _key_of(structure: pytree.TreeSpec) -> Hashable:
    if structure.is_leaf():
        return None
    return structure.type, repr(structure.context), *map(_key_of, structure.children())

"""A call's arguments, split into the tensors that a graph takes and all else, which it bakes in."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from .._capture.adapters import is_in_host_memory
from .._capture.errors import NeedsPython, Uncapturable
from .._capture.trace import PLAIN_TYPES
from .._engines.constants import Refusal

_SIMPLE = frozenset({torch.Tensor, type(None), bool, int, float, str})


class Slot(NamedTuple):
    """Stands for the tensor at this position."""

    position: int


class Template(NamedTuple):
    structure: Any  # a TreeSpec, or for flat arguments the keywords
    leaves: list[Any]

    def fill(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        leaves = [tensors[leaf.position] if type(leaf) is Slot else leaf for leaf in self.leaves]
        if not isinstance(self.structure, tuple):
            return pytree.tree_unflatten(leaves, self.structure)
        positional = len(leaves) - len(self.structure)
        return leaves[:positional], dict(zip(self.structure, leaves[positional:]))


def check_tensor(tensor: torch.Tensor) -> None:
    plain = (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and is_in_host_memory(tensor)
        and tensor.layout is torch.strided
    )
    if not plain or tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj():
        raise Refusal("an argument is not a plain, dense CPU tensor")


def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], Template, Hashable]:
    """The tensors, each once; how to put the arguments together again; and a key for all but the tensors."""
    leaves: list[Any] = [*args, *kwargs.values()]
    structure: Any = tuple(kwargs)
    if not _SIMPLE.issuperset(map(type, leaves)):
        leaves, structure = pytree.tree_flatten((args, kwargs), is_leaf=lambda value: type(value) is torch.Size)
    tensors: list[torch.Tensor] = []
    slots: dict[int, Slot] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in slots:
                check_tensor(leaf)
                slots[id(leaf)] = Slot(len(tensors))
                tensors.append(leaf)
            leaves[index] = slots[id(leaf)]
        elif not isinstance(leaf, PLAIN_TYPES):
            # A module that takes a tokenizer's output only unpacks it for a submodule, which is compiled whole.
            obstacle = NeedsPython if isinstance(leaf, Mapping) else Uncapturable
            raise obstacle(f"an argument is an object of type {type(leaf).__name__}")
    # repr tells 1 from 1.0 and True, and makes NaN equal to itself.
    key = structure if isinstance(structure, tuple) else repr(structure), repr(leaves)
    return tensors, Template(structure, leaves), key

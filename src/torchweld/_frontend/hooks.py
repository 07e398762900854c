"""Which module hooks can be traced. Any other has effects that a graph would lose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .. import _torch
from .._integrations import transformers

# These only recompute an attribute from the parameters.
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


def hook_tables(module: nn.Module) -> list[dict[int, Callable[..., object]]]:
    return [vars(module)[kind] for kind in _torch.HOOK_TABLES]


def weight_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in hook_tables(module)[0].values() if isinstance(hook, _WEIGHT_HOOKS)]


def recomputed_attributes(module: nn.Module) -> set[str]:
    return {
        _torch.pruned_name_of(hook) if isinstance(hook, BasePruningMethod) else hook.name
        for hook in weight_hooks(module)
    }


def is_own_to_library(hook: object) -> bool:
    """A library installs such a hook by itself, and it changes no result."""
    return transformers.is_collecting_hook(hook)


def _is_pure(hook: object) -> bool:
    return isinstance(hook, _WEIGHT_HOOKS) or is_own_to_library(hook)


def has_effects(module: nn.Module) -> bool:
    own = (hook for table in hook_tables(module) for hook in table.values())
    return any(_torch.global_hook_tables()) or not all(map(_is_pure, own))

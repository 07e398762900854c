"""Which module hooks can be traced. Any other has effects that a graph would lose."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These only recompute an attribute from the parameters.
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[kind] for kind in _KINDS]


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(torch_module, f"_global{kind}") for kind in _KINDS]


def weight_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in hook_tables(module)[0].values() if isinstance(hook, _WEIGHT_HOOKS)]


def recomputed_attributes(module: nn.Module) -> set[str]:
    return {hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name for hook in weight_hooks(module)}


def _is_pure(hook: Any) -> bool:
    # transformers collects hidden states with hooks, and returns them from the same call.
    return isinstance(hook, _WEIGHT_HOOKS) or getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def has_effects(module: nn.Module) -> bool:
    own = (hook for table in hook_tables(module) for hook in table.values())
    return any(global_hook_tables()) or not all(map(_is_pure, own))

"""transformers collects hidden states with hooks, which it installs when they are first asked for."""

from __future__ import annotations

import sys

import torch

from .. import _torch

PACKAGE = "transformers"
# The package through which its layers call their functions. Other packages of this name are a user's own.
KERNELS = "kernels._internals kernels.layer"
SETUP_FLAG = "_output_capturing_hooks_installed"  # an attribute of the model
_COLLECTOR = "transformers.utils.output_capturing"


def in_aten(operator: object) -> object:
    """While compiling, transformers has an operator of its own where eager has ATen's."""
    return (
        torch.ops.aten._grouped_mm.default if str(operator) == "transformers.grouped_mm_fallback.default" else operator
    )


def is_collecting_hook(hook: object) -> bool:
    """What such a hook collects is returned from the same call."""
    return getattr(hook, "__module__", "") == _COLLECTOR


def collects_from(module: torch.nn.Module) -> bool:
    """Whether a call around this one is collecting from inside the module, where a graph would run no hooks."""
    collector = sys.modules.get(_COLLECTOR)
    if collector is None or not collector._active_collector.get():
        return False
    inner = (each for each in module.modules() if each is not module)
    return any(is_collecting_hook(hook) for each in inner for hook in vars(each)[_torch.FORWARD_HOOKS].values())


def keep_collector_by_thread() -> None:
    """While anything compiles, the collector would move into one global, where all threads' hidden states mix.

    It needs that only in code that Dynamo is reading.
    """
    collector = sys.modules.get(_COLLECTOR)
    if collector is not None:
        vars(collector)["is_torchdynamo_compiling"] = torch.compiler.is_dynamo_compiling

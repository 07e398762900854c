"""The common operators on plain tensors, with the least Python. On small tensors that is all of their cost."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .memory import adopted
from .operators import aten, parameters, takes_numbers_as_tensors
from .plain import Kernel
from .switches import switches

_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.mv.default, aten.dot.default
_REDUCTIONS = aten.sum.dim_IntList, aten.mean.dim
_is_autocasting = torch._C._is_any_autocast_enabled


def _method_of(op: Any) -> Any:
    """The tensor's method for the operator, which is quicker to call. None if it may choose another overload."""
    given = [each for each in parameters(op) if not each.kwarg_only]
    gives_tensor = [str(result.type) for result in op._schema.returns] == ["Tensor"]
    if not (given and given[0].name == "self" and gives_tensor) or any(each.is_out for each in parameters(op)):
        return None
    is_simple = torch.Tag.pointwise in op.tags and all(str(each.type) == "Tensor" for each in given)
    usable = (is_simple and op is not aten.clone.default) or op in _PRODUCTS or op in _REDUCTIONS
    return getattr(torch._C.TensorBase, op.overloadpacket.__name__, None) if usable else None


def with_shortcut(op: Any, general: Kernel) -> Kernel:
    method = _method_of(op)
    if method is None:
        return general
    in_place = op._schema.is_mutable
    passed_on = (list, bool, type(None)) if op in _REDUCTIONS else (int, float) if takes_numbers_as_tensors(op) else ()

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if kwargs or switches.mixing.dtype is not None or _is_autocasting():
            return general(*args, **kwargs)
        aliases: list[Any] = []
        for arg in args:  # `borrowed`, spelt out
            if aliases and (type(arg) in passed_on or (type(arg) is Tensor and arg.is_cpu)):
                aliases.append(arg)
                continue
            try:
                memory = arg.untyped_storage()._memory
            except AttributeError:  # a CPU tensor that may be written to, or a number that needs care
                return general(*args)
            known = memory.alias
            geometry = arg.dtype, arg.storage_offset(), arg.shape, arg.stride(), arg.is_conj(), arg.is_neg()
            if memory.is_held or known is None or known[0] != geometry:
                return general(*args)
            aliases.append(known[1])
        if not in_place:
            return adopted(method(*aliases), switches.auto_dnnl)
        target: Tensor = args[0]
        target.untyped_storage()._memory.before_write()  # type: ignore[attr-defined]
        method(*aliases)
        return target

    return kernel

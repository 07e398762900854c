"""The common operators on plain tensors, with the least Python. On small tensors that is all of their cost."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .._amp.switches import switches
from .memory import CPU, adopted
from .operators import Kernel, Operator, aten, parameters, takes_numbers_as_tensors, takes_two_tensors

_PRODUCTS = aten.mm.default, aten.bmm.default, aten.addmm.default, aten.mv.default, aten.dot.default
_REDUCTIONS = aten.sum.dim_IntList, aten.mean.dim
_is_autocasting, _in_inference_mode = _torch.is_any_autocast_enabled, torch.is_inference_mode_enabled


def _method_of(op: Operator) -> Any:
    """The tensor's method for the operator, which is quicker to call. None if it may choose another overload."""
    given = [each for each in parameters(op) if not each.kwarg_only]
    gives_tensor = [str(result.type) for result in _torch.schema_of(op).returns] == ["Tensor"]
    if not (given and given[0].name == "self" and gives_tensor) or any(each.is_out for each in parameters(op)):
        return None
    is_simple = torch.Tag.pointwise in op.tags and all(str(each.type) == "Tensor" for each in given)
    usable = (is_simple and op is not aten.clone.default) or op in _PRODUCTS or op in _REDUCTIONS
    return getattr(_torch.TensorBase, op.overloadpacket.__name__, None) if usable else None


@functools.lru_cache(maxsize=256, typed=True)
def _scalar(number: float, dtype: torch.dtype, _for_inference: bool) -> Tensor:
    """Autograd cannot save one that was made in inference mode."""
    return torch.scalar_tensor(number, dtype=dtype, device=CPU)


def ready_number(number: float, dtype: torch.dtype) -> Tensor | None:
    """The number as the CPU's kernels convert it beside a tensor of this dtype. Nobody may write to it.

    Narrower floats compute with more of its digits, and the cache could not tell 0.0 from -0.0.
    """
    is_wide = dtype is torch.float32 or dtype is torch.float64
    return _scalar(number, dtype, _in_inference_mode()) if is_wide and number and -1e18 < number < 1e18 else None


def _alias(x: Any) -> Tensor | None:
    """What `borrowed` would give, if it is at hand. None for a CPU tensor or a number."""
    try:
        memory = x.untyped_storage()._memory
        geometry, alias = memory.alias
    except (AttributeError, TypeError):
        return None
    is_same = geometry == (x.dtype, x.storage_offset(), x.shape, x.stride(), x.is_conj(), x.is_neg())
    return alias if is_same and not memory.is_internal else None


def _of_one(method: Kernel, general: Kernel) -> Kernel:
    def kernel(x: object) -> Any:
        alias = _alias(x)
        if alias is None or switches.mixing.dtype is not None or _is_autocasting():
            return general(x)
        return adopted(method(alias), switches.auto_dnnl)

    return kernel


def _of_two(method: Kernel, general: Kernel, takes_numbers: bool, in_place: bool) -> Kernel:
    def kernel(x: Any, y: Any, **kwargs: Any) -> Any:
        first = _alias(x)
        if first is None or kwargs or switches.mixing.dtype is not None or _is_autocasting():
            return general(x, y, **kwargs)
        kind = type(y)
        if takes_numbers and (kind is float or kind is int):
            second = y if (ready := ready_number(y, x.dtype)) is None else ready
        elif (second := y if kind is Tensor and y.is_cpu else _alias(y)) is None:
            return general(x, y)
        if not in_place:
            return adopted(method(first, second), switches.auto_dnnl)
        x.untyped_storage()._memory.before_write()
        method(first, second)
        return x

    return kernel


def _of_any(method: Kernel, general: Kernel, settings: tuple[type, ...], in_place: bool) -> Kernel:
    def kernel(x: Any, *rest: Any, **kwargs: Any) -> Any:
        aliases = [_alias(x)]
        if aliases[0] is None or kwargs or switches.mixing.dtype is not None or _is_autocasting():
            return general(x, *rest, **kwargs)
        for arg in rest:
            if type(arg) not in settings and (arg := _alias(arg)) is None:
                return general(x, *rest)
            aliases.append(arg)
        if not in_place:
            return adopted(method(*aliases), switches.auto_dnnl)
        x.untyped_storage()._memory.before_write()
        method(*aliases)
        return x

    return kernel


def with_shortcut(op: Operator, general: Kernel) -> Kernel:
    method, in_place = _method_of(op), _torch.schema_of(op).is_mutable
    if method is None:
        return general
    if len(parameters(op)) == 1 and not in_place:
        return _of_one(method, general)
    if takes_two_tensors(op):
        return _of_two(method, general, takes_numbers_as_tensors(op), in_place)
    return _of_any(method, general, (list, bool, type(None)) if op in _REDUCTIONS else (), in_place)

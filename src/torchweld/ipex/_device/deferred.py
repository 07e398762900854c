"""Convolutions that have not run yet. The calls that follow one are recorded, for the common passes to fuse.

One runs when its values are needed, and before any operator writes to any device memory. So whatever it reads is
still as it was, and it keeps that alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._frontend.python_runs import is_transformed
from .._amp.switches import switches
from .inference import OperatorCall, infer_call
from .lowered import PackedWeight, run_lowered, run_on_cpu
from .memory import CPU, Memory, adopted, in_any_layout, materialize_all, memory_of, owned_memory, waiting
from .operators import AUTOGRAD_KEY, BACKEND_KEY, Kernel, Operator, aten

_MOST_WAITING = 16  # tensors for each thread, since each keeps an input alive
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_ACTIVATIONS = aten.relu.default, aten.hardtanh.default, aten.leaky_relu.default
# Calls join in this order only, which keeps the number of kernels small.
_RANKS = {aten.convolution.default: 0, _BATCH_NORM: 1, aten.add.Tensor: 2, **dict.fromkeys(_ACTIVATIONS, 3)}


class Deferred:
    """A convolution, or one call on its parent's result. A chain of them has one lock."""

    owner: weakref.ref[Memory]

    def __init__(
        self, call: OperatorCall, tensors: list[Tensor], weight: PackedWeight, parent: Deferred | None = None
    ) -> None:
        self.call, self.tensors, self.weight, self.parent = call, tensors, weight, parent
        self.lock: threading.RLock = parent.lock if parent else threading.RLock()
        self.is_extended = False
        self.values: Tensor | None = None

    def compute(self) -> Tensor:
        """The caller holds the lock. No convolution runs twice: fusion stops at a result that is still wanted."""
        if self.values is None:
            links = [self]
            while (earlier := links[0].parent) and not earlier._is_wanted():
                links.insert(0, earlier)
            chain, tensors = tuple(link.call for link in links), [each for link in links for each in link.tensors]
            if earlier:
                (self.values,) = run_on_cpu(chain, tensors, [earlier.compute()])
            else:
                (self.values,) = run_lowered(chain, tensors, self.weight)
            self.parent, self.tensors = None, []
        return self.values

    def _is_wanted(self) -> bool:
        memory = self.owner()
        return self.values is not None or (memory is not None and memory.deferred is self)

    def give_to(self, tensor: Tensor) -> Tensor:
        memory = memory_of(tensor)
        self.owner = weakref.ref(memory)
        memory.defer(self, tensor.stride())
        return tensor

    def new_tensor(self) -> Tensor:
        result = self.call.result
        return self.give_to(adopted(torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=CPU)))


def can_wait(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can read them later, as they are now."""
    return all(owned_memory(each) and each.dtype == torch.float32 and not each.is_neg() for each in tensors)


def defer(call: OperatorCall, tensors: list[Tensor], weight: PackedWeight) -> Tensor:
    """A device tensor for the result of a convolution of these host tensors."""
    if len(waiting) >= _MOST_WAITING and len(waiting) >= _MOST_WAITING * threading.active_count():
        materialize_all()
    return Deferred(call, tensors, weight).new_tensor()


def _deferred_of(x: Any) -> Deferred | None:
    """What will compute the tensor, and nothing more than it."""
    memory = owned_memory(x)
    if memory is None or not isinstance(deferred := memory.deferred, Deferred):
        return None
    is_whole = x.shape == deferred.call.result.shape and x.stride() == memory.reported_strides
    return deferred if is_whole and x.dtype == torch.float32 and not (x.storage_offset() or x.is_neg()) else None


def _join(op: Operator, args: Sequence[Any], place: int = 0, in_place: bool = False) -> Tensor | None:
    """Records the call, if the argument at `place` is deferred and it is not too late."""
    x = args[place]
    last = _deferred_of(x) if switches.mixing.dtype is None and switches.auto_dnnl else None
    if last is None or _RANKS[last.call.op] >= _RANKS[op]:
        return None
    others = [arg for at, arg in enumerate(args) if at != place and isinstance(arg, Tensor)]
    call = infer_call(op, args, place) if can_wait(others) else None
    if call is None:
        return None
    link = Deferred(call, list(map(in_any_layout, others)), last.weight, last)
    with last.lock:
        if last.is_extended or last.values is not None:
            return None
        last.is_extended = True
        return link.give_to(x) if in_place else link.new_tensor()


def _join_sum(op: Operator, args: Sequence[object], in_place: bool) -> Tensor | None:
    x, y = args
    place = 0 if in_place or _deferred_of(x) else 1
    are_alike = isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape
    return _join(op, args, place, in_place) if are_alike else None


def with_joining(op: Operator, general: Kernel) -> Kernel:
    """A kernel that tries to join a deferred convolution first, if the operator can."""
    functional = getattr(getattr(aten, op.overloadpacket.__name__.removesuffix("_")), _torch.overload_name_of(op))
    in_place, join = functional is not op, _join_sum if functional is aten.add.Tensor else _join

    def kernel(*args: object, **kwargs: object) -> Tensor:
        result = join(functional, args, in_place=in_place) if waiting and not kwargs else None
        return general(*args, **kwargs) if result is None else result

    return kernel if functional in _RANKS else general


def _batch_norm(x: Tensor, *rest: Any) -> Tensor:
    """It takes the composite operator's place, above autograd and every transform, to spare its empty results."""
    weight, bias, mean, variance, training, _, eps, _ = rest
    is_inference = waiting and not (training or torch.is_grad_enabled() or is_transformed()) and type(x) is Tensor
    if is_inference and mean is not None and variance is not None:
        vectors, channels = (weight, bias, mean, variance), x.shape[1:2]
        fits = all(vector is None or vector.shape == channels for vector in vectors)
        if fits and (result := _join(_BATCH_NORM, (x, *vectors, 0.0, eps))) is not None:
            return result
    return aten.batch_norm.default.decompose(x, *rest)


def register(library: torch.library.Library) -> None:
    for key in (AUTOGRAD_KEY, BACKEND_KEY):
        library.impl(aten.batch_norm.default, _batch_norm, key)

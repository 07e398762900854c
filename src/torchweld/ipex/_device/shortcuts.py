"""The steps of an fp32 convolutional net, with the least Python. Between large kernels it runs from cold caches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._frontend.python_runs import is_transformed
from ..._ir import compute
from ..._ir.compute import PoolGeometry
from ..._ir.graph import Spec
from ..._plan.plan import Plan
from ..._plan.single import plan_alone
from ..._settings import Settings
from .._amp.switches import switches
from . import epilogues
from .deferred import as_operand, extended
from .inference import Geometry, infer_described, infer_output
from .layers import host_isa
from .memory import InternalBuffer, Memory, borrowed, from_buffer, materialize_all, owned_memory, whole_float32
from .operands import any_internal
from .operators import AUTOGRAD_KEY, BACKEND_KEY, aten
from .plain import Kernel

_F32 = torch.float32


def _values(memory: Memory) -> Tensor:
    buffer = memory.buffer
    assert buffer
    return buffer.tensor


@functools.lru_cache(maxsize=4096)
def _reported_strides(op: Any, shape: torch.Size, *strides: tuple[int, ...]) -> tuple[int, ...]:
    reported = infer_described(op, tuple(Geometry(_F32, shape, each) for each in strides))
    assert reported
    return reported[0].strides


def _activation(op: Any, general: Kernel) -> Kernel:
    call, in_place, name = op._op, op._schema.is_mutable, op.overloadpacket.__name__.removesuffix("_")
    functional = getattr(aten, name).default

    def kernel(x: Tensor, *settings: Any, **kwargs: Any) -> Tensor:
        memory = whole_float32(x)
        if memory is None:
            return general(x, *settings, **kwargs)
        strides = None if in_place else _reported_strides(functional, x.shape, memory.reported_strides)
        step = epilogues.activation(name, *settings) if memory.deferred else None
        if step and (result := extended(x, memory, step, strides)) is not None:
            return result
        return _computed(x, memory, strides, functools.partial(call, _values(memory), *settings, **kwargs))

    return kernel


def _arithmetic(op: Any, general: Kernel) -> Kernel:
    call, in_place, name = op._op, op._schema.is_mutable, op.overloadpacket.__name__.removesuffix("_")
    functional = getattr(aten, name).Tensor

    def kernel(x: Any, y: Any, **kwargs: Any) -> Tensor:
        first, second = whole_float32(x), whole_float32(y)
        if not (owned_memory(x) and owned_memory(y) and x.shape == y.shape and x.dtype == y.dtype == _F32):
            return general(x, y, **kwargs)
        strides = None if in_place else _reported_strides(functional, x.shape, x.stride(), y.stride())
        if name == "add" and not kwargs:
            swaps = not in_place and not (first and first.deferred)
            target, memory, other = (y, second, x) if swaps else (x, first, y)
            if memory and memory.deferred:
                result = extended(target, memory, epilogues.sum_with(as_operand(other)), strides)
                if result is not None:
                    return result
        if first is None or second is None:
            return general(x, y, **kwargs)
        return _computed(x, first, strides, functools.partial(call, _values(first), _values(second), **kwargs))

    return kernel


def _computed(x: Tensor, memory: Memory, strides: tuple[int, ...] | None, run: Kernel) -> Tensor:
    """With no strides, `run` works in place."""
    if strides is not None:
        return from_buffer(InternalBuffer(run()), strides)
    materialize_all()
    memory.store(InternalBuffer(run()), memory.reported_strides)
    return x


def elementwise(op: Any, general: Kernel, plain: Kernel) -> Kernel:
    """For an activation, or for arithmetic on two tensors of one shape."""
    on_held = (_arithmetic if op._overloadname == "Tensor" else _activation)(op, general)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if switches.mixing.dtype is not None:
            return general(*args, **kwargs)
        return (on_held if switches.auto_dnnl and any_internal(args) else plain)(*args, **kwargs)

    return kernel


def _whole_in_inference(x: Tensor) -> Memory | None:
    """For composite operators, whose kernels stand above autograd and every transform."""
    usable = switches.auto_dnnl and not (torch.is_grad_enabled() or switches.mixing.dtype)
    return whole_float32(x) if usable and type(x) is Tensor and not is_transformed() else None


def _batch_norm(x: Tensor, *rest: Any) -> Tensor:
    """In eval mode it joins a deferred convolution, or at least spares the composite operator's empty tensors."""
    training, momentum, eps = rest[4:7]
    memory = None if training or x.dim() < 2 else _whole_in_inference(x)
    if memory is None:
        return aten.batch_norm.default.decompose(x, *rest)
    strides = _normalized_strides(x.shape, memory.reported_strides)
    step = epilogues.batch_norm(x, rest[:4], eps) if memory.deferred else None
    if step and (result := extended(x, memory, step, strides)) is not None:
        return result
    weight, bias, mean, variance = (None if tensor is None else borrowed(tensor) for tensor in rest[:4])
    values = torch.batch_norm(_values(memory), weight, bias, mean, variance, False, momentum, eps, False)
    return from_buffer(InternalBuffer(values), strides)


@functools.lru_cache(maxsize=4096)
def _normalized_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    vectors = [Geometry(_F32, shape[1:2], (1,))] * 4
    reported = infer_described(aten.native_batch_norm.default, (Geometry(_F32, shape, strides), *vectors, False, 1, 1))
    assert reported
    return reported[0].strides


@functools.lru_cache(maxsize=256)
def _pool_plan(source: Geometry, shape: torch.Size, geometry: PoolGeometry, threads: int) -> Plan:
    example = torch.empty_strided(source.shape, source.strides, dtype=_F32, device="meta")
    size, result = tuple(shape[2:]), Spec(tuple(shape), _F32)
    return plan_alone(compute.pool, example, ("max", size, geometry), result, Settings(host_isa()))


def _max_pool(op: Any, axes: int) -> Kernel:
    """Without gradients nobody needs the indices, which the CPU's kernel always finds."""

    def geometry(taps: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil: bool = False) -> Any:
        sizes: Sequence[Any] = [tuple(each) * (axes // len(each)) for each in (taps, stride or taps, padding, dilation)]
        return PoolGeometry(sizes[0], sizes[1], sizes[2], sizes[3], ceil)

    def kernel(x: Tensor, *settings: Any) -> Tensor:
        memory = _whole_in_inference(x) if x.dim() == axes + 2 and host_isa() else None
        reported = infer_output(op, (x, *settings), {}) if memory else None
        if not memory or not reported or reported[0].dtype != _F32:
            return op.decompose(x, *settings)
        source = _values(memory)
        described = Geometry(_F32, source.shape, source.stride())
        plan = _pool_plan(described, reported[0].shape, geometry(*settings), torch.get_num_threads())
        return from_buffer(InternalBuffer(plan.run([source])[0]), reported[0].strides)

    return kernel


def register(library: torch.library.Library) -> None:
    pools = {op: _max_pool(op, axes) for op, axes in ((aten.max_pool2d.default, 2), (aten.max_pool3d.default, 3))}
    for op, kernel in {aten.batch_norm.default: _batch_norm, **pools}.items():
        for key in (AUTOGRAD_KEY, BACKEND_KEY):
            library.impl(op, kernel, key)

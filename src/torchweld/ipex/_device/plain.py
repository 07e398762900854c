"""The kernel of every operator: the CPU's, on CPU tensors over the same memory."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .._amp.switches import switches
from .memory import CPU, borrowed, follow_host, is_ours, memory_of, on_device, on_host, set_geometry
from .operators import Kernel, Operator, parameters, takes_numbers_as_tensors

# Each kind of number: one of that kind, and the dtype that holds it exactly.
_NUMBERS: dict[type, tuple[Any, torch.dtype]] = {
    **dict.fromkeys((bool, torch.SymBool), (True, torch.bool)),
    **dict.fromkeys((int, torch.SymInt), (1, torch.int64)),
    **dict.fromkeys((float, torch.SymFloat), (1.0, torch.float64)),
    complex: (1j, torch.complex128),
}
# BatchNorm's schemas do not tell: it writes its statistics when it trains, and only then.
_WRITE_STATISTICS = "native_batch_norm", "_native_batch_norm_legit", "batch_norm_update_stats"
_STATISTICS = "running_mean", "running_var"


def _down(value: Any) -> Any:
    if isinstance(value, Tensor):
        return borrowed(value)
    kind = type(value)
    if kind is list or kind is tuple:
        return [_down(item) for item in value]
    return CPU if kind is torch.device and is_ours(value) else value


def up(value: object, is_dil: bool) -> Any:
    if isinstance(value, Tensor):
        # The device has only dense tensors. The other kinds stay on the CPU, and mix with its own.
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        return on_device(value, is_dil, True) if is_dense else value
    return type(value)([up(item, is_dil) for item in value]) if isinstance(value, (list, tuple)) else value


def follow(tensor: Tensor, alias: Tensor) -> None:
    """The CPU's kernel may have resized what it wrote to."""
    storage, host = tensor.untyped_storage(), alias.untyped_storage()
    if storage.data_ptr() != host.data_ptr() or storage.nbytes() != host.nbytes():
        follow_host(storage, host)
    geometry = alias.storage_offset(), alias.shape, alias.stride()
    if geometry != (tensor.storage_offset(), tensor.shape, tensor.stride()):
        set_geometry(tensor, storage, *geometry)


def as_tensor(number: complex, partner: Tensor) -> Tensor:
    """A number that C++ wrapped as a tensor reaches Python bare. This one promotes `partner` as that one did."""
    example, dtype = _NUMBERS[type(number)]
    exact = torch.scalar_tensor(number, dtype=dtype, device=CPU)
    if partner.dim() and partner.dtype.is_floating_point and not dtype.is_complex:  # neither promotes it
        return exact
    promoted = torch.result_type(partner, example)
    return exact if torch.result_type(partner, exact) == promoted else exact.to(promoted)


def rewrapping(op: Operator, function: Kernel, skipped: int = 0) -> Kernel:
    """`function` takes `skipped` arguments, and then the operator's."""
    places = [at for at, p in enumerate(parameters(op), skipped) if str(p.type) in ("Tensor", "Optional[Tensor]")]
    if len(places) < 2:
        return function

    def call(*args: Any, **kwargs: object) -> Any:
        for at in places:
            if at < len(args) and type(args[at]) in _NUMBERS:
                tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
                partner = next((each for each in tensors if each.dtype != torch.bool), tensors[0])
                args = (*args[:at], as_tensor(args[at], partner), *args[at + 1 :])
        return function(*args, **kwargs)

    return call


def _reading(call: Kernel, makes_dil: bool) -> Kernel:
    def kernel(*args: object, **kwargs: object) -> Any:
        if kwargs:
            kwargs = {name: _down(value) for name, value in kwargs.items()}
        return up(call(*map(_down, args), **kwargs), makes_dil and switches.auto_dnnl)

    return kernel


def _pointwise_in_place(call: Kernel) -> Kernel:
    """Most writes are these, which resize nothing."""

    def kernel(target: Tensor, *args: object, **kwargs: object) -> Tensor:
        if not target.is_cpu:
            memory_of(target).before_write()
        if kwargs:
            kwargs = {name: _down(value) for name, value in kwargs.items()}
        call(borrowed(target), *map(_down, args), **kwargs)
        return target

    return kernel


def _writing(call: Kernel, written: list[tuple[int, str]]) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = [args[at] if at < len(args) else kwargs.get(name) for at, name in written]
        targets = [t for each in given for t in (each if isinstance(each, (list, tuple)) else [each]) if t is not None]
        aliases = {id(tensor): on_host(tensor, writes=True) for tensor in targets}
        owners = {id(aliases[id(tensor)]): tensor for tensor in targets}

        def down(value: object) -> Any:
            if isinstance(value, (list, tuple)):
                return [down(item) for item in value]
            return aliases[id(value)] if id(value) in aliases else _down(value)

        def returned(value: object) -> Any:
            return owners[id(value)] if id(value) in owners else up(value, switches.auto_dnnl)

        try:
            result = call(*map(down, args), **{name: down(value) for name, value in kwargs.items()})
        finally:  # a kernel may resize, and then fail
            for tensor in targets:
                if not tensor.is_cpu:
                    follow(tensor, aliases[id(tensor)])
        return tuple(map(returned, result)) if isinstance(result, tuple) else returned(result)

    return kernel


@functools.cache
def plain_kernel(op: Operator) -> Kernel:
    call, names = (
        _torch.native_callable_of(op)
        if takes_numbers_as_tensors(op)
        else rewrapping(op, _torch.native_callable_of(op)),
        [p.name for p in parameters(op)],
    )
    hidden = _STATISTICS if op.overloadpacket.__name__ in _WRITE_STATISTICS else ()
    written = [(at, p.name) for at, p in enumerate(parameters(op)) if p.is_write or p.name in hidden]
    reading = _reading(call, any(isinstance(p.type, torch.TensorType) for p in parameters(op)))
    if not written:
        return reading
    if written == [(0, "self")] and torch.Tag.pointwise in op.tags:
        return _pointwise_in_place(call)
    writing = _writing(call, written)
    if "training" in names and all(name in hidden for _, name in written):
        training = names.index("training")
        return lambda *args: writing(*args) if args[training] else reading(*args)
    return writing

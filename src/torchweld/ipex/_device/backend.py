"""What torch asks of a backend besides kernels, arranged so that CPU programs do not notice it."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .memory import CPU, NAME, device, is_ours, materialize_all

_device_type = itertools.repeat(torch.autograd.DeviceType.PrivateUse1).__next__  # quicker than a Python function
_Generator: Any = torch.Generator


class _Module(_torch.BackendModule):
    """`torch.dpcpp`"""

    def __init__(self, activate: Callable[[], object]) -> None:
        self._lazy_init = activate  # torch calls this before it makes the device's first tensor

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)

    def synchronize(self, device: object = None) -> None:
        """Runs the deferred convolutions. Every other operator has finished when it returns."""
        materialize_all()

    def device(self, device: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class _Thread(threading.local):
    interrupted: BaseException | None = None


_thread = _Thread()
_raise_if_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after a call


class _Guard(_torch.DeviceGuard):
    """C++ destructors call `type_` while a hook's exception is pending. Left so, that would abort the process."""

    def __getattribute__(self, name: str) -> Any:
        try:  # the first Python code to run: an ordinary look-up would already lose the exception
            _raise_if_pending()
        except BaseException as error:
            _thread.interrupted = error
        return _device_type if name == "type_" else super().__getattribute__(name)


def _beside(seed: Any, output: Any) -> Any:
    crosses = (
        isinstance(seed, Tensor) and isinstance(output, Tensor) and {seed.device, output.device} == {CPU, device()}
    )
    return seed.to(output.device) if crosses else seed


class _Engine(_torch.ImperativeEngine):
    """Runs backward passes on the calling thread, as for the CPU."""

    def run_backward(self, tensors: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
        seeds = tuple(map(_beside, grad_tensors, tensors)) if len(tensors) == len(grad_tensors) else grad_tensors
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(tensors, seeds, *args, **kwargs)
        except SystemError:  # "returned NULL without setting an exception": the guard took it
            if _thread.interrupted is None:
                raise
            raise _thread.interrupted from None
        finally:
            _thread.interrupted = None


class _MakesCpuGenerators(type(_Generator)):  # type: ignore[misc]
    """The device draws from the CPU's generators. torch's own class refuses the device, and cannot be changed."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__call__(*args, **kwargs)
        place = args[0] if len(args) == 1 else kwargs.get("device")
        names_device = isinstance(place, (str, torch.device)) and is_ours(torch.device(place))
        return _Generator(CPU) if names_device else _Generator(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Generator) if cls is Generator else super().__instancecheck__(value)


class Generator(_Generator, metaclass=_MakesCpuGenerators):
    """`torch.Generator`"""


def _start_autograd_without_threads() -> None:
    """The first backward pass starts a thread for each device then known. After that no forked child can run one."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device=CPU, requires_grad=True).backward()


def announce(activate: Callable[[], object]) -> None:
    """The least with which torch takes the device's name."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.device_count():  # a CUDA build may have no GPU
        _start_autograd_without_threads()
    _torch.set_up_backend(NAME, backend_module=_Module(activate), device_guard=_Guard())
    # Or DataLoader would pin memory for the device, and programs that pick "the accelerator" would move to it.
    _torch.ACCELERATOR.set(lambda: accelerator)
    _torch.ACCELERATOR_OR_CPU.set(lambda *_: accelerator or CPU)


def register() -> None:
    _torch.AUTOGRAD_ENGINE.set(_Engine())
    torch.Generator = Generator  # type: ignore[misc]

"""What is known to be safe in a forward. Whatever is not listed here sends the module to Python."""

from __future__ import annotations

import builtins
import enum
import functools
import os
import random
import sys
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from ... import _torch
from ..._integrations import sentences, transformers


class Code(enum.Enum):
    """How a module's code is treated when a forward runs it."""

    USER = enum.auto()  # all that it names must be safe, and is guarded
    LIBRARY = enum.auto()  # it has no effects that matter, but the settings that it names are guarded
    PLUMBING = enum.auto()  # it has no effects, and reads no settings
    AS_CALLER = enum.auto()  # USER if the user's code called it, and else PLUMBING
    APART = enum.auto()  # neither it nor what it calls is part of the trace


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CODE = {
    Code.AS_CALLER: f"torch numpy.lib._npyio_impl numpy.lib.npyio {' '.join(sys.stdlib_module_names)}",
    Code.LIBRARY: f"""
        {transformers.PACKAGE} {transformers.KERNELS} {sentences.PACKAGE} diffusers einops
        torch.nn torch.functional torch._tensor torch._VF torch._jit_internal torch.amp
        torch.cuda.amp torch.cpu.amp torch.autograd torch.distributions torch.backends.mha torch.ao torch.masked
        torch.signal torch.utils.checkpoint
    """,
    Code.PLUMBING: """
        torchweld torchweld.ipex._jit.scripted sympy numpy abc typing enum re contextlib functools inspect
        torch._dynamo torch._compile torch.compiler torch.jit torch.fx torch.onnx torch.overrides torch.func
        torch._functorch torch._subclasses torch._prims_common torch._refs torch._utils torch.nested torch.profiler
        torch.utils._pytree torch.utils._contextlib torch.utils._python_dispatch torch.utils._device
        torch.torch_version copy typing_extensions packaging huggingface_hub.dataclasses
    """,
    # An import happens once. An operator's own code runs at every call, as a step in ATen.
    Code.APART: """
        importlib _frozen_importlib torch._ops torch._library torch.library
        torchweld.ipex._device torchweld.ipex._amp torchweld.ipex._jit
        torchweld._runtime torchweld._codegen torchweld.ops._weight_norm.cpu
    """,
}
_CODE_OF = {name: code for code, names in _CODE.items() for name in names.split()}  # a later entry wins

IGNORED_FUNCTIONS = {
    # Their answers are fixed for the life of a process.
    *((f"torch.{name}", "is_available") for name in ("cuda", "backends.mps", "distributed")),
    # They run when a tensor happens to be freed.
    *(("weakref", "remove"), ("_weakrefset", "_remove"), ("torch.utils.weak", "remove")),
}
# Libraries draw from these too, as wav2vec2 does in training.
RANDOM_MODULES = frozenset({"random", "numpy", "numpy.random"})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

_PURE_BUILTINS = _words(
    """
    abs all any ascii bin callable chr delattr dir divmod format getattr hasattr hex isinstance issubclass iter len max
    min next oct ord pow repr round setattr sorted sum vars __build_class__
    """
)
_PURE_MODULES = _words(
    """
    math cmath _operator itertools _functools _bisect _heapq _struct _collections _json _weakref
    torch._C._nn torch._C._fft torch._C._linalg torch._C._special
    """
)
_PURE_TYPES = _words("builtins collections itertools functools operator types typing weakref numpy re")
# A capture is made for each setting of these modes.
_TORCH_MODES = _words(
    """
    is_grad_enabled is_autocast_enabled is_autocast_cpu_enabled get_autocast_dtype get_autocast_cpu_dtype
    get_autocast_gpu_dtype get_default_dtype _get_deterministic_algorithms _get_tracing_state _is_tracing
    _has_torch_function _has_torch_function_unary _has_torch_function_variadic
    """
)
_IMPURE_IN_TORCH = frozenset({"from_file", "frombuffer"})
_IMPURE_IN_NUMPY = frozenset({"fromfile", "datetime64"})

# A fake tensor answers these otherwise than the real one.
TENSOR_INTERNALS = _words(
    """
    data_ptr const_data_ptr untyped_storage storage_offset is_shared share_memory_ is_inference is_pinned
    grad grad_fn is_leaf retains_grad _version _base _cdata
    """
)

CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_TRANSPARENT = frozenset(
    {object, *CONTAINERS, OrderedDict, defaultdict, functools.partial, types.SimpleNamespace, property, BaseException}
)
_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo, type(np.sum)),
    *(types.UnionType, types.GenericAlias, types.GetSetDescriptorType, types.MemberDescriptorType, types.CodeType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    getattr(builtins, "sentinel", type(None)),  # from Python 3.15
)
_CONSTANTS_FROM = frozenset({"typing", "re", "operator", "torch._ops", "torch._library"})
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def code_of(module: str | None) -> Code:
    name = module or ""
    return _code_of(name, sys.modules.get(name.partition(".")[0]))


@functools.cache
def _code_of(name: str, package: types.ModuleType | None) -> Code:
    if name.partition(".")[0] in sys.stdlib_module_names and not _is_standard(package):
        return Code.USER  # such as the user's own wave.py
    if name.startswith("namedtuple_"):  # a generated constructor
        return Code.PLUMBING
    while name and name not in _CODE_OF:
        name = name.rpartition(".")[0]
    return _CODE_OF.get(name, Code.USER)


def _is_standard(package: types.ModuleType | None) -> bool:
    origin = getattr(getattr(package, "__spec__", None), "origin", None) or ""
    is_inside = origin.startswith(os.path.dirname(os.__file__)) and "-packages" not in origin
    return is_inside or origin in ("built-in", "frozen")


def is_library(module: str | None) -> bool:
    """Whether its variables are caches and registries, more than the user's settings."""
    package = (module or "").partition(".")[0]
    return package == "torch" or code_of(module) in (Code.LIBRARY, Code.PLUMBING, Code.APART)


def is_native(kind: type) -> bool:
    """Whether the class is written in C, so that its instances may keep state outside their attributes."""
    is_static = kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE
    return bool(is_static) or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def is_constant(value: Any) -> bool:
    """Whether nothing can change within the value, but attributes that a subclass adds, and using it has no effect."""
    kind = type(value)
    if issubclass(kind, _CONSTANTS) or kind.__name__ == "_tuplegetter":
        return True
    if kind is torch.jit.ScriptFunction:
        return not any(effect in str(value.inlined_graph) for effect in ("prim::Print", "aten::warn", "= ^"))
    module = str(kind.__module__)
    if module.startswith("torch") and "__members__" in vars(kind):  # an enumeration from C++
        return True
    return module in _CONSTANTS_FROM or module.startswith(("torch._library.", "torch.torch_version"))


def is_transparent(kind: type) -> bool:
    """Whether an instance's whole state is its attributes and its items."""
    return all(base in _TRANSPARENT or base is torch.Size or not is_native(base) for base in kind.__mro__)


def is_generator(value: object) -> bool:
    return issubclass(type(value), _GENERATORS)


def is_pure_class(kind: type) -> bool:
    """Of a native class: whether making an instance has no effect, and reads nothing but its arguments."""
    if kind.__module__ in ("torch", "torch._C"):
        return kind is not torch.Generator and "Storage" not in kind.__name__
    if kind.__module__.startswith("pybind11") or "__members__" in vars(kind):  # an enumeration, or its base
        return True
    return kind.__module__ in _PURE_TYPES and kind.__name__ not in _IMPURE_IN_NUMPY


def is_pure_function(function: types.BuiltinFunctionType) -> bool:
    name, module = function.__name__, function.__module__ or ""
    if module == "builtins":
        return name in _PURE_BUILTINS
    if module in ("torch", "torch._C"):
        is_operator = getattr(_torch.VariableFunctions, name, None) is not None
        return name in _TORCH_MODES or (is_operator and name not in _IMPURE_IN_TORCH)
    if module.partition(".")[0] == "numpy":
        return name not in _IMPURE_IN_NUMPY and not module.startswith("numpy.random")
    return module in _PURE_MODULES

"""The interface of Intel Extension for PyTorch. Importing this registers the `dpcpp` device."""

import sys

from . import core, jit
from ._device.memory import NAME as _NAME
from ._device.registration import register as _register
from ._layers import LinearFuseRelu, LinearRelu
from ._optimize import optimize
from ._precision import (
    AmpConf,
    AutoMixPrecision,
    enable_auto_mix_precision,
    enable_auto_mixed_precision,
    enable_auto_optimization,
    get_auto_mix_precision,
)
from ._torch_jit import route_torch_jit as _route_torch_jit
from .core import (
    disable_auto_dnnl,
    disable_jit_opt,
    disable_mix_bf16_fp32,
    enable_auto_dnnl,
    enable_jit_opt,
    enable_mix_bf16_fp32,
    get_auto_dnnl,
    get_dil_tensor_sizes,
    get_dil_tensor_strides,
    get_jit_opt,
    get_mix_bf16_fp32,
    get_train,
    is_bf16_dil_tensor,
    is_dil_tensor,
    is_fp32_dil_tensor,
    is_int8_dil_tensor,
    set_execution_mode,
)

DEVICE = _NAME

__all__ = [
    "DEVICE", "AmpConf", "AutoMixPrecision", "LinearFuseRelu", "LinearRelu", "core", "disable_auto_dnnl",
    "disable_jit_opt", "disable_mix_bf16_fp32", "enable_auto_dnnl", "enable_auto_mix_precision",
    "enable_auto_mixed_precision", "enable_auto_optimization", "enable_jit_opt", "enable_mix_bf16_fp32",
    "get_auto_dnnl", "get_auto_mix_precision", "get_dil_tensor_sizes", "get_dil_tensor_strides", "get_jit_opt",
    "get_mix_bf16_fp32", "get_train", "is_bf16_dil_tensor", "is_dil_tensor", "is_fp32_dil_tensor",
    "is_int8_dil_tensor", "jit", "optimize", "set_execution_mode",
]  # fmt: skip

_register()
_route_torch_jit()
# For code that the user cannot edit.
sys.modules.update(
    {"intel_pytorch_extension": sys.modules[__name__], "intel_pytorch_extension.core": core, "_torch_ipex": core}
)

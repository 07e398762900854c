"""The interface of Intel Extension for PyTorch. Importing this names the `dpcpp` device, and routes `torch.jit`."""

import sys

from . import _C, core, jit, llm, quantization
from ._device.memory import NAME as _NAME
from ._device.registration import activate as _activate
from ._device.registration import announce as _announce
from ._layers import LinearFuseRelu, LinearRelu
from ._missing import lacking as _lacking
from ._optimize import enable_onednn_fusion, fast_bert, has_xpu, optimize, set_logging_level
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
    is_parameter_tensor,
    set_execution_mode,
)
from .core import get_auto_dnnl as _get_auto_optimization
from .llm import OnDevice
from .llm import optimize as optimize_transformers
from .llm import set_optimized_model_for_generation as _set_optimized_model_for_generation

__version__ = "2.8.0+torchweld"  # of the interface
DEVICE: str

__all__ = [
    "DEVICE",
    "_C",
    "AmpConf",
    "AutoMixPrecision",
    "LinearFuseRelu",
    "LinearRelu",
    "OnDevice",
    "_get_auto_optimization",
    "_set_optimized_model_for_generation",
    "core",
    "disable_auto_dnnl",
    "disable_jit_opt",
    "disable_mix_bf16_fp32",
    "enable_auto_dnnl",
    "enable_auto_mix_precision",
    "enable_auto_mixed_precision",
    "enable_auto_optimization",
    "enable_jit_opt",
    "enable_mix_bf16_fp32",
    "enable_onednn_fusion",
    "fast_bert",
    "get_auto_dnnl",
    "get_auto_mix_precision",
    "get_dil_tensor_sizes",
    "get_dil_tensor_strides",
    "get_jit_opt",
    "get_mix_bf16_fp32",
    "get_train",
    "has_xpu",
    "is_bf16_dil_tensor",
    "is_dil_tensor",
    "is_fp32_dil_tensor",
    "is_int8_dil_tensor",
    "is_parameter_tensor",
    "jit",
    "llm",
    "optimize",
    "optimize_transformers",
    "quantization",
    "set_execution_mode",
    "set_logging_level",
]  # fmt: skip


def __getattr__(name: str) -> str:
    if name != "DEVICE":
        raise AttributeError(_lacking(name))
    _activate()  # a module with no tensors can be moved without torch noticing the device
    return globals().setdefault(name, _NAME)


_announce()
_route_torch_jit()
# For code that the user cannot edit.
sys.modules.update(
    {"intel_pytorch_extension": sys.modules[__name__], "intel_pytorch_extension.core": core, "_torch_ipex": core}
)

"""IPEX's post-training quantization, over torchweld's calibration and recipes."""

from typing import NoReturn

from .._missing import lacking
from ._autotune import autotune
from ._configs import (
    WoqActQuantMode,
    WoqLowpMode,
    WoqWeightDtype,
    WoqWeightQScheme,
    default_dynamic_qconfig,
    default_dynamic_qconfig_mapping,
    default_static_qconfig,
    default_static_qconfig_mapping,
    get_smooth_quant_qconfig_mapping,
    get_weight_only_quant_qconfig_mapping,
)
from ._prepared import convert, prepare

__all__ = [
    "WoqActQuantMode", "WoqLowpMode", "WoqWeightDtype", "WoqWeightQScheme", "autotune", "convert",
    "default_dynamic_qconfig", "default_dynamic_qconfig_mapping", "default_static_qconfig",
    "default_static_qconfig_mapping", "get_smooth_quant_qconfig_mapping", "get_weight_only_quant_qconfig_mapping",
    "prepare",
]  # fmt: skip


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(lacking(f"quantization.{name}"))

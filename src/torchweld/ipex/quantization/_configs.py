"""IPEX's configurations, which are torch's `QConfig`s, and what each asks of torchweld."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao

from ..._quant.recipe import INT4

Config: TypeAlias = ao.QConfig | ao.QConfigMapping

WoqWeightDtype = enum.IntEnum("WoqWeightDtype", "INT8 INT4 NF4 FP8")
WoqLowpMode = enum.IntEnum("WoqLowpMode", "NONE FP16 BF16 INT8", start=0)
WoqWeightQScheme = enum.IntEnum("WoqWeightQScheme", "UNDEFINED ASYMMETRIC SYMMETRIC", start=0)
WoqActQuantMode = enum.IntEnum(
    "WoqActQuantMode",
    "NONE PER_TENSOR PER_IC_BLOCK PER_BATCH PER_BATCH_IC_BLOCK "
    "PER_TENSOR_SYM PER_IC_BLOCK_SYM PER_BATCH_SYM PER_BATCH_IC_BLOCK_SYM",
    start=-1,
)

_INT8_WEIGHTS = ao.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric)
# IPEX clips one range for a whole tensor by a histogram. With a range for each channel, the extremes do better.
default_static_qconfig = ao.QConfig(ao.MinMaxObserver.with_args(), _INT8_WEIGHTS)
default_dynamic_qconfig = ao.QConfig(
    ao.PlaceholderObserver.with_args(dtype=torch.float, is_dynamic=True), _INT8_WEIGHTS
)
default_static_qconfig_mapping = ao.QConfigMapping().set_global(default_static_qconfig)
default_dynamic_qconfig_mapping = ao.QConfigMapping().set_global(default_dynamic_qconfig)

_WEIGHTS = {
    **dict.fromkeys((torch.qint8, torch.quint8, torch.int8, torch.uint8), torch.int8),
    **dict.fromkeys((torch.quint4x2, INT4), INT4),
}
_OBSERVERS = {  # subclasses first
    ao.HistogramObserver: "histogram",
    **dict.fromkeys((ao.MovingAverageMinMaxObserver, ao.MovingAveragePerChannelMinMaxObserver), "moving_average"),
    **dict.fromkeys((ao.MinMaxObserver, ao.PerChannelMinMaxObserver), "min_max"),
}
_FUNCTIONS: dict[object, type] = {F.linear: nn.Linear, F.conv1d: nn.Conv1d, F.conv2d: nn.Conv2d, F.conv3d: nn.Conv3d}


def get_smooth_quant_qconfig_mapping(alpha: float | str = 0.5, *observers: object, **options: object) -> Config:
    """Static int8. Calibration always balances inputs against weights, by its own measure, so no option matters."""
    return ao.QConfigMapping().set_global(default_static_qconfig)


def get_weight_only_quant_qconfig_mapping(
    *,
    weight_dtype: int | torch.dtype = WoqWeightDtype.INT8,
    lowp_mode: int = WoqLowpMode.NONE,
    act_quant_mode: int = WoqActQuantMode.PER_BATCH_IC_BLOCK_SYM,
    group_size: int = -1,
    weight_qscheme: int = WoqWeightQScheme.UNDEFINED,
) -> Config:
    """Weights in torchweld's groups. Only `weight_dtype` has an effect."""
    named = weight_dtype if isinstance(weight_dtype, torch.dtype) else WoqWeightDtype(weight_dtype)
    dtypes: dict[object, torch.dtype] = {WoqWeightDtype.INT8: torch.int8, WoqWeightDtype.INT4: INT4}
    dtype = dtypes.get(named) or _weights_of(named)
    activation, weight = (ao.PlaceholderObserver.with_args(dtype=each) for each in (torch.float, dtype))
    return ao.QConfigMapping().set_global(ao.QConfig(activation, weight))


def _weights_of(named: object) -> torch.dtype:
    if not isinstance(named, torch.dtype) or named not in _WEIGHTS:
        instead = "INT4" if named == WoqWeightDtype.NF4 else "INT8, or ipex.optimize with a dtype of 16 bits"
        raise NotImplementedError(f"weights in {getattr(named, 'name', named)} are not supported: use {instead}")
    return _WEIGHTS[named]


class _Kind(NamedTuple):
    weights: torch.dtype
    observer: str  # or "", if inputs are scaled as they come


def _kind_of(qconfig: ao.QConfig) -> _Kind:
    activation, weight = qconfig.activation(), qconfig.weight()
    if isinstance(activation, ao.FakeQuantizeBase):
        raise NotImplementedError("quantization-aware training is not supported: calibrate the trained model instead")
    weights = _weights_of(weight.dtype)
    if isinstance(activation, ao.PlaceholderObserver) or getattr(activation, "is_dynamic", False):
        return _Kind(weights, "")
    observer = next((name for kind, name in _OBSERVERS.items() if isinstance(activation, kind)), "")
    if not observer or _WEIGHTS.get(activation.dtype) != torch.int8:
        raise NotImplementedError(
            f"activations in {activation.dtype} by {type(activation).__name__} are not supported: use a "
            "MinMaxObserver, a MovingAverageMinMaxObserver or a HistogramObserver of 8 bits"
        )
    return _Kind(weights, observer)


class Scheme(NamedTuple):
    weights: torch.dtype
    observer: str  # or "", if inputs are scaled as they come
    mapping: ao.QConfigMapping
    is_tuned: bool = False

    @property
    def needs_calls(self) -> bool:
        """To learn the ranges, or else the layers among which the mapping or `autotune` chooses."""
        return bool(self.observer) or self.is_tuned or None in _qconfigs(self.mapping)

    def takes(self, model: nn.Module, layer: str) -> bool:
        """As in torch: a name counts before a pattern, that before a type, and a parent's name for its children."""
        mapping, path = self.mapping, layer.partition("#")[0]
        parts = path.split(".")
        for name in (".".join(parts[:count]) for count in range(len(parts), 0, -1)):
            if name in mapping.module_name_qconfigs:
                return mapping.module_name_qconfigs[name] is not None
        for pattern, qconfig in mapping.module_name_regex_qconfigs.items():
            if re.match(pattern, path):
                return qconfig is not None
        by_type = {_FUNCTIONS.get(kind, kind): each for kind, each in mapping.object_type_qconfigs.items()}
        return by_type.get(type(model.get_submodule(path)), mapping.global_qconfig) is not None


def _qconfigs(mapping: ao.QConfigMapping) -> Iterator[ao.QConfig | None]:
    yield mapping.global_qconfig
    yield from (each for kind, each in mapping.object_type_qconfigs.items() if _has_weights(kind))
    yield from (*mapping.module_name_regex_qconfigs.values(), *mapping.module_name_qconfigs.values())


def _has_weights(kind: object) -> bool:
    """torch's own mappings also name activations and norms, which are never rounded here."""
    return kind in _FUNCTIONS or kind in _FUNCTIONS.values()


def scheme_of(config: Config) -> Scheme:
    if not isinstance(config, (ao.QConfig, ao.QConfigMapping)):
        raise TypeError(f"expected a QConfig or a QConfigMapping, not {type(config).__name__}")
    mapping = config if isinstance(config, ao.QConfigMapping) else ao.QConfigMapping().set_global(config)
    if mapping.module_name_object_type_order_qconfigs:
        raise NotImplementedError("set_module_name_object_type_order is not supported: use set_module_name")
    kinds = [_kind_of(each) for each in _qconfigs(mapping) if each is not None]
    if not kinds:
        raise ValueError("the QConfigMapping has no QConfig for a linear or a convolution layer")
    if len({(kind.weights, bool(kind.observer)) for kind in kinds}) > 1:
        raise NotImplementedError(
            "a QConfigMapping may not mix static with dynamic quantization, or int8 with int4: "
            "give each layer its precision in a torchweld.Recipe instead"
        )
    return Scheme(*kinds[0], mapping)

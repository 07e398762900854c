"""A calibration entry, as the choice of precision that the common passes read from a layer."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from ..._ir.arguments import ContractionArgs
from ..._ir.graph import shape_of
from ..._passes.choices import Choice, groups_of
from ..._quant.recipe import Layer
from .configure import FULL_SCALE, CalibrationEntry


class InputRange(NamedTuple):
    low: float
    high: float


def input_range(entry: CalibrationEntry, is_never_negative: bool) -> InputRange:
    """A scale marked uint8 reaches twice as far, and needs no sign if the input has none."""
    reach = FULL_SCALE / entry.inputs_scale[0]
    if not entry.inputs_uint8_used[0]:
        return InputRange(-reach, reach)
    return InputRange(0.0 if is_never_negative else -2 * reach, 2 * reach)


def choose_int8(layer: Node, inputs: InputRange) -> None:
    shape = shape_of(ContractionArgs(layer).weight)
    low, high, mean = ((value,) * (shape[1] * groups_of(layer)) for value in (inputs.low, inputs.high, 0.0))
    layer.meta["choice"] = Choice("int8", "static", Layer("int8", "static", shape, low, high, mean))

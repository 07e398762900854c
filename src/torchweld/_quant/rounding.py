"""Rounds a linear layer's weight into a format with a scale for each group."""

from __future__ import annotations

import torch
import xxhash
from torch import Tensor

from .._codegen.formats import WeightFormat
from .._codegen.isa import Isa
from .._kernels.machine import Machine
from .._kernels.rounding import launch_round_weights
from .._runtime.program import Program
from .._runtime.views import View
from .._system import thread_count


def checksum_of(weight: Tensor) -> str:
    # An axis of size one may have any stride, which a view as bytes refuses.
    flat = weight.detach().resolve_neg().contiguous().as_strided((weight.numel(),), (1,))
    return xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy().data)


def recalled(weight: Tensor, format: WeightFormat, importance: Tensor, isa: Isa, rows: Tensor, checksum: str) -> Tensor:
    """The rows that calibration made, for as long as the weight has the values that it had then."""
    return rows if checksum_of(weight) == checksum else searched(weight, format, importance, isa)


def searched(weight: Tensor, format: WeightFormat, importance: Tensor | None, isa: Isa) -> Tensor:
    """As rows of int32 lanes. `importance` says how much an error counts in each column."""
    (rows, depth), machine = weight.shape, Machine(isa, thread_count())
    result = torch.empty(rows, format.row_lanes(depth), dtype=torch.int32, device="cpu")
    importance = torch.ones(depth, device="cpu") if importance is None else importance
    tensors = weight.resolve_neg().contiguous(), importance.float().contiguous(), result
    Program([launch_round_weights(machine, format, *map(View.of_constant, tensors))], [], [], [], *machine).run([])
    return result

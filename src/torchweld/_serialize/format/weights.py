"""Checks that the parts of a rounded weight have the types that its node claims, since kernels read them directly."""

from __future__ import annotations

import torch
from torch.fx import Node

from ..._codegen.formats import FORMATS
from ..._ir import stored
from ..._ir.arguments import StoredArgs
from ..._ir.graph import Spec, spec_of
from ..._runtime.views import dense_strides
from .errors import require

_F32 = torch.float32


def _dense(shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    return Spec(shape, dtype, dense_strides(shape))


def check_stored_weight(node: Node) -> None:
    args, shape = StoredArgs(node), spec_of(node).shape
    parts = [(node, _dense(shape, args.dtype)), (args.factors, _dense(shape[:1], _F32))]
    fits = (
        len(shape) > 1
        and args.dtype.is_floating_point
        and all(each.op == "placeholder" for each in node.all_input_nodes)
    )
    if node.target is stored.narrow_weight:
        parts.append((args.values, _dense(shape, torch.bfloat16)))
    elif node.target is stored.grouped_weight:
        parts.append((args.values, _dense((shape[0], FORMATS[args.format].row_lanes(args.depth)), torch.int32)))
        fits &= shape[1:] == (args.depth,)
    else:
        parts += [(args.values, _dense(shape, torch.int8)), (args.steps, _dense((shape[1] * args.groups,), _F32))]
        parts += [(each, _dense(shape[:1], _F32)) for each in (args.units, args.offsets)]
        fits &= shape[0] % args.groups == 0
    fits &= all(part is None or spec_of(part) == wanted for part, wanted in parts)
    require(fits, "the parts of a rounded weight do not fit together")

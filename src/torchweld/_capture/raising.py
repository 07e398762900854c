"""Which nodes may raise on some values. Eager raises even if nothing reads the result, so they are never dropped."""

from __future__ import annotations

import torch
from torch.fx import Node

from .. import _torch
from .._ir import compute
from .._ir.arguments import MapReduceArgs
from .._ir.graph import Spec
from .operators import name_of

_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}
# Besides views, elementwise operators, reductions, gradients and operators that take no tensor.
_TAKE_ANY_VALUES = frozenset(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _log_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training
    _safe_softmax _scaled_dot_product_flash_attention_for_cpu _softmax _to_copy _unsafe_view _weight_norm_interface
    adaptive_max_pool2d adaptive_max_pool3d addmm avg_pool2d avg_pool3d baddbmm bmm cat constant_pad_nd convolution copy
    cumprod cumsum empty_like fill flip floor_divide full_like gelu hardswish max_pool2d_with_indices
    max_pool3d_with_indices mm native_batch_norm native_group_norm native_layer_norm new_empty new_empty_strided
    new_full new_ones new_zeros ones_like repeat sort unsafe_split zero zeros_like
    """.split()  # noqa: SIM905
)


def may_raise(node: Node) -> bool:
    if node.target is compute.map_reduce:
        return any(term.op in ("take", "nonzero") for term in MapReduceArgs(node).formula.terms)
    if node.target is compute.bags:
        return True
    op = node.target
    if not isinstance(op, _torch.OpOverload) or op.namespace != "aten" or not node.all_input_nodes:
        return False
    name, spec = name_of(op), node.meta["spec"]
    if name in _DIVISIONS and isinstance(spec, Spec) and not spec.dtype.is_floating_point:
        divisor = node.args[1]
        return isinstance(divisor, Node) or bool(divisor == 0)
    if op.is_view or torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags:
        return False
    return name not in _TAKE_ANY_VALUES and "backward" not in name and "upsample" not in name

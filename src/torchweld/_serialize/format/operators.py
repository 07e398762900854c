"""The operators that a file may name. Each computes tensors from its arguments, and touches nothing else."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from ... import _torch
from ..._capture import recurrent
from ..._ir import movement, stored
from .errors import ModelFileError, require, shown

# A name that has been released stays, so that older files open.
_ATEN = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _addmm_activation _assert_async _assert_scalar _assert_tensor_metadata
    _cdist_forward _conj _convolution _embedding_bag _embedding_bag_forward_only _euclidean_dist _fft_c2c _fft_c2r
    _fft_r2c _fused_rms_norm _grouped_mm _int_mm _is_all_true _is_any_true _linalg_check_errors _linalg_det
    _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd _log_softmax _masked_softmax _native_batch_norm_legit
    _native_batch_norm_legit_no_training _native_multi_head_attention _neg_view _pdist_forward _prelu_kernel
    _reshape_alias _safe_softmax _scaled_dot_product_flash_attention_for_cpu _softmax _to_copy
    _transformer_encoder_layer_fwd _trilinear _unsafe_index _unsafe_index_put _unsafe_view _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _weight_norm_interface __lshift__ __rshift__ abs acos acosh adaptive_max_pool2d adaptive_max_pool3d add addbmm
    addcdiv addcmul addmm addmv addr affine_grid_generator alias all amax amin aminmax angle any arange argmax argmin
    as_strided asin asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm bartlett_window bernoulli binary_cross_entropy
    binary_cross_entropy_with_logits bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor blackman_window block_diag bmm bucketize cat ceil celu channel_shuffle cholesky_inverse
    cholesky_solve clamp clamp_max clamp_min clone col2im complex conj_physical constant_pad_nd convolution copy
    copysign cos cosh count_nonzero cummax cummin cumprod cumsum deg2rad detach diag_embed diagonal diagonal_copy
    diagonal_scatter digamma dist div dot elu embedding empty empty_like empty_permuted empty_strided eq erf erfc erfinv
    exp exp2 expand expm1 exponential eye fft_fftfreq fft_rfftfreq fill flip floor floor_divide fmax fmin fmod frac
    frexp full full_like gather gcd ge gelu glu grid_sampler_2d grid_sampler_3d gt hamming_window hann_window hardshrink
    hardsigmoid hardswish hardtanh heaviside histc huber_loss hypot i0 igamma igammac im2col index index_add index_copy
    index_fill index_put index_reduce index_select isin isinf isnan isneginf isposinf kaiser_window kthvalue lcm ldexp
    le leaky_relu lerp lgamma lift_fresh lift_fresh_copy linalg_cholesky_ex linalg_cross linalg_eig linalg_inv_ex
    linalg_lu_factor_ex linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular linalg_vector_norm linspace log
    log10 log1p log2 log_sigmoid_forward logaddexp logaddexp2 logcumsumexp logical_and logical_not logical_or
    logical_xor logit logspace logsumexp lt masked_fill masked_scatter max max_pool2d_with_indices
    max_pool3d_with_indices max_unpool2d max_unpool3d maximum mean median min minimum mish mkldnn_rnn_layer mm mode
    mse_loss mul multinomial mv nan_to_num nanmedian nansum native_batch_norm native_dropout native_group_norm
    native_layer_norm ne neg new_empty new_empty_strided new_full new_ones new_zeros nextafter nll_loss2d_forward
    nll_loss_forward norm normal normal_functional ones ones_like permute pixel_shuffle pixel_unshuffle poisson polar
    polygamma pow prod put rad2deg rand rand_like randint randint_like randn randn_like randperm reciprocal
    reflection_pad1d reflection_pad2d reflection_pad3d relu remainder renorm repeat repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d roll rot90 round rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce
    searchsorted select select_scatter sgn sigmoid sign signbit silu sin sinc sinh slice slice_scatter smooth_l1_loss
    softplus softshrink sort special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr
    special_ndtri special_xlog1py split split_with_sizes sqrt squeeze stack std std_mean sub sum t take tan tanh
    threshold topk trace transpose tril tril_indices triu triu_indices trunc unbind unfold uniform unsafe_split
    unsafe_split_with_sizes unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d var var_mean vdot view view_as_complex view_as_real where
    xlogy zero zeros zeros_like
"""
_ALLOWED = {
    "aten": frozenset(_ATEN.split()),
    "prims": frozenset({"broadcast_in_dim", "convert_element_type", "iota", "rev", "sum", "var"}),
    "torchweld": frozenset({"max_unpool", "recur", "weight_norm"}),
}
_STORED = Node, Node | None, torch.dtype
# What the tracer and `save` add, with the type of each argument. docs/saved-models.md defines them.
_OWN: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "item": (operator.getitem, (Node, int)),
    "literal": (movement.literal, (torch.Tensor,)),
    "view": (movement.restride, (Node, tuple, tuple, tuple, object)),
    "write": (movement.overwrite, (Node, tuple, Node, tuple, object)),
    "narrow_weight": (stored.narrow_weight, _STORED),
    "grouped_weight": (stored.grouped_weight, (*_STORED, str, int)),
    "scaled_weight": (stored.scaled_weight, (*_STORED, Node, Node | None, Node | None, int, tuple)),
}
_OWN_NAMES = {target: name for name, (target, _) in _OWN.items()}


def name_of(target: Any) -> str:
    """Such as "aten.add.Tensor"."""
    return _OWN_NAMES.get(target) or str(target)


def target_of(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    if name in _OWN:
        target, kinds = _OWN[name]
        fits = len(args) == len(kinds) and all(map(isinstance, args, kinds)) and not kwargs
    else:
        target, parameters = _overload(name)
        given = dict(zip(parameters, args), **kwargs)
        fits = len(given) == len(args) + len(kwargs) and given.keys() <= parameters.keys()
        fits = fits and all(key in given or has_default for key, has_default in parameters.items())
    require(fits, f"{name} has the wrong arguments")
    return target


@functools.lru_cache(maxsize=4096)
def _overload(name: str) -> tuple[Any, dict[str, bool]]:
    namespace, packet, overload = [*name.split(".", 2), "", ""][:3]
    if packet in _ALLOWED.get(namespace, ()):
        if namespace == "torchweld":
            importlib.import_module("torchweld.ops")  # which registers them
            recurrent.operator()
        found = getattr(getattr(torch.ops, namespace), packet, None)
        if found is None or overload not in found.overloads():
            raise ModelFileError(f"it needs the operator {shown(name)}, which torch {torch.__version__} lacks")
        schema = _torch.schema_of(target := getattr(found, overload))
        if not schema.is_mutable and all("Tensor" in str(result.type) for result in schema.returns):
            return target, {each.name: each.has_default_value() for each in schema.arguments}
    raise ModelFileError(f"the operator {shown(name)} is not on the list of those that a saved model may use")

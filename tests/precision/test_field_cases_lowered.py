"""The field cases in bf16 and int8, within the bounds of docs/precision.md."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchweld
from tests.support.field_cases import CASES
from tests.support.precision import error, layers_of

BOUNDS = {torch.bfloat16: 1e-2, torch.int8: 4e-2}


@pytest.mark.parametrize(
    ("dtype", "row"),
    [(torch.bfloat16, "avx512_bf16"), (torch.bfloat16, "avx2"), (torch.int8, "avx512_vnni"), (torch.int8, "avx2")],
    ids=str,
)
@pytest.mark.parametrize("name", CASES)
def test_field_case(name, dtype, row, use_isa):
    use_isa(row)
    (eager, eager_args), (model, args) = CASES[name](), CASES[name]()
    batch = tuple(x.nan_to_num() if x.numel() else torch.randn(2, *x.shape[1:]) for x in args)
    fast = torchweld.optimize(model, dtype=dtype, calibration=[batch] if dtype == torch.int8 else None)
    for _ in range(2):
        for actual, expected in zip(tree_leaves(fast(*args)), tree_leaves(eager(*eager_args)), strict=True):
            assert (actual.shape, actual.dtype, actual.stride()) == (expected.shape, expected.dtype, expected.stride())
            assert torch.equal(actual.isnan(), expected.isnan())
            assert not expected.numel() or error(actual.nan_to_num(), expected.nan_to_num()) <= BOUNDS[dtype]
    torch.testing.assert_close(args, eager_args, rtol=0, atol=0, equal_nan=True)

    fast(*batch)  # finite and not empty, so that kernels run
    native = [step.precision for step in layers_of(fast) if step.engine == "native"]
    lowered = [precision for precision in native if precision.startswith("int8" if dtype == torch.int8 else "bf16")]
    assert lowered
    # There, one product is shared, and the two steps that scale it also go by addmm's name.
    assert len(native) - len(lowered) == (2 if name == "addmm_alpha_beta" else 0)

import pytest
import torch

from tests.ops.weight_norm_oracle import check, inputs
from torchweld import ops


@pytest.mark.parametrize(("dim", "dtype"), [(0, torch.float32), (1, torch.float16), (-1, torch.float64)], ids=str)
def test_opcheck(device, dim, dtype):
    v, g, grad = inputs((7, 5, 3), dim, dtype, device=device)
    v = v.mT.contiguous().mT
    _, norms = ops.weight_norm(v, g, dim, return_norms=True)
    backward = torch.library.opcheck(torch.ops.torchweld.weight_norm_backward, (grad, v, g, norms, dim))
    forward = torch.library.opcheck(torch.ops.torchweld.weight_norm, (v.requires_grad_(), g.requires_grad_(), dim))
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}


def test_inductor_runs_both_kernels_in_one_graph_for_any_size(kernels_only, device):
    compiled = torch.compile(lambda v, g, dim: ops.weight_norm(v, g, 1), fullgraph=True, dynamic=True)
    check(*inputs((7, 5, 3), 1, device=device), 1, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*inputs((9, 6, 70), 1, device=device), 1, compiled)


def test_export_keeps_the_operator():
    layer, x = ops.apply_weight_norm(torch.nn.Linear(5, 4)), torch.randn(2, 5)
    program = torch.export.export(layer, (x,))
    assert torch.ops.torchweld.weight_norm.default in [node.target for node in program.graph.nodes]
    torch.testing.assert_close(program.module()(x), layer(x))

import pytest
import torch

from torchweld import ops

V, G = torch.ones(4, 5, 3), torch.ones(4, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((V, G, 3), IndexError, r"dim 3 is out of range for v of shape \(4, 5, 3\)"),
        ((V, G, -4), IndexError, "dim -4 is out of range"),
        ((V, G, 1.0), TypeError, "dim must be an int or None, not float"),
        ((V, G, True), TypeError, "dim must be an int or None, not bool"),
        ((V, G, 1), ValueError, r"g must have shape \(1, 5, 1\) for v of shape \(4, 5, 3\) and dim 1, not \(4, 1, 1\)"),
        ((V, torch.ones(1, 1, 3), -1), ValueError, "one norm of the whole tensor"),
        ((V, 2.0), TypeError, "g must be a tensor, not float"),
        (([1.0], G), TypeError, "v must be a tensor, not list"),
        ((V.long(), G.long()), TypeError, "v must be float32, .* not torch.int64"),
        ((V, G.half()), TypeError, "g must be torch.float32 for v of torch.float32, not torch.float16"),
        ((V, G.to("meta")), ValueError, "v is on cpu but g is on meta"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.weight_norm(*arguments)


@pytest.mark.parametrize(
    ("grad", "norms", "error", "message"),
    [
        (V[:2], G, ValueError, "grad must have shape"),
        (V.half(), G, TypeError, "grad must be torch.float32"),
        (V, G[:2], ValueError, "norms must have shape"),
        (V, G.half(), TypeError, "norms must be torch.float32"),
    ],
)
def test_the_backward_operator_checks_what_its_kernel_will_read(grad, norms, error, message):
    with pytest.raises(error, match=message):
        torch.ops.torchweld.weight_norm_backward(grad, V, G, norms, 0)

import pytest
import torch

from torchweld._codegen.isa import select_isa
from torchweld.ops._weight_norm import definition


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def kernels_only(monkeypatch):
    """Fails the test if the plain definition runs in place of a kernel."""
    if select_isa() is None:
        pytest.skip("this CPU has no kernels")
    for direction in ("forward", "backward"):
        monkeypatch.setattr(definition, direction, lambda *args: pytest.fail("the plain definition ran"))

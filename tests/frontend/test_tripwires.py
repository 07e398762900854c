import pytest
import torch

import torchweld
from torchweld._frontend.guards import tripwires
from torchweld._runtime.tripwire import Copies

TENSOR_CHANGES = {
    "in place": lambda p: p.mul_(2),
    "through a view": lambda p: p[1:].zero_(),
    "new data": lambda p: setattr(p, "data", torch.ones(4)),
    "a slice of its data": lambda p: setattr(p, "data", p.data[1:]),
    "shared memory": lambda p: p.share_memory_(),
    "swapped": lambda p: torch.utils.swap_tensors(p, torch.nn.Parameter(torch.ones(4))),
}


@pytest.mark.parametrize("change", TENSOR_CHANGES)
def test_a_tensor_trips_the_wire_when_changed_but_not_when_read(change):
    with torch.inference_mode():
        uncounted = torch.ones(2)
    parameters = [torch.nn.Parameter(torch.randn(4)) for _ in range(3)]
    wire = tripwires.on_tensors([uncounted, *parameters])
    with torch.no_grad():
        parameters[2].sum()
        assert wire.is_intact()
        TENSOR_CHANGES[change](parameters[2])
    assert not wire.is_intact()


@pytest.mark.skipif(not tripwires.has_dict_versions(), reason="dicts have no version")
@pytest.mark.parametrize("through_dynamo", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.eval(),
        lambda m: delattr(m, "training"),
        lambda m: m.register_forward_hook(print),
        lambda m: setattr(m, "__class__", torch.nn.Tanh),
    ],
)
def test_a_dict_trips_the_wire_when_changed_but_not_when_read(change, through_dynamo, monkeypatch):
    if through_dynamo:
        monkeypatch.setattr(tripwires, "_has_version_tags", lambda: False)
    module = torch.nn.ReLU()
    wire = tripwires.on_objects([vars(module), module._forward_hooks], [module])
    module(torch.ones(1))
    assert wire.is_intact()
    change(module)
    assert not wire.is_intact()


def test_without_tripwires_changes_are_still_seen(monkeypatch):
    monkeypatch.setattr(tripwires, "_tensor_layout", lambda: None)
    monkeypatch.setattr(tripwires, "has_dict_versions", lambda: False)
    fast, x = (
        torchweld.optimize(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU()).eval()),
        torch.randn(9, 4),
    )
    with torch.no_grad():
        for slope in (0.1, 0.1, 0.5):
            fast[1].negative_slope = slope
            fast[0].weight.add_(1)
            torch.testing.assert_close(
                fast(x), torch.nn.functional.leaky_relu(x @ fast[0].weight.T + fast[0].bias, slope)
            )
    assert not torchweld.explain(fast).fallbacks


@pytest.mark.parametrize("size", [8, 4096])
def test_copies_notice_a_change_to_any_run(size):
    runs = torch.zeros(100, size, dtype=torch.uint8)
    copies = Copies([(run.data_ptr(), bytes(size)) for run in runs])
    for run in runs:
        assert copies.is_intact()
        run[-1] = 1
        assert not copies.is_intact()
        run[-1] = 0

import pytest
import torch

from torchweld._codegen.isa import ISAS


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def use_isa(monkeypatch):
    """Any row on any host: one that the host lacks runs from its portable definitions, and never counts as AMX."""
    monkeypatch.setattr("torchweld._settings.has_amx", lambda isa: False)
    return lambda name: monkeypatch.setattr("torchweld._api.isa_or_warn", lambda: ISAS[name])

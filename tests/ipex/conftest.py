import dataclasses

import pytest
import torch

import torchweld.ipex  # noqa: F401  (registers the device)
from torchweld.ipex._amp.switches import switches


@pytest.fixture(autouse=True)
def seeded_with_switches_restored():
    before = dataclasses.replace(switches)
    torch.manual_seed(0)
    yield
    vars(switches).update(vars(before))

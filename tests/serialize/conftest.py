from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weld"


@pytest.fixture
def format_1():
    """Saved by the first release that had the format. It must never be made again."""
    return Path(__file__).parent.parent / "data" / "model-v1.weld"

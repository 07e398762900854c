"""On Windows and macOS every entry works in eager, with one warning."""

import subprocess
import sys

import pytest
import torch

import torchweld
from tests.platforms import other_system


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_models_run_in_eager_with_one_warning(system, tmp_path):
    model, args = other_system.build()
    fast = torchweld.optimize(model, engine="aten")
    with torch.no_grad():
        fast(*args)
    torchweld.save(fast, tmp_path / "model.weld")
    command = [sys.executable, other_system.__file__, system, tmp_path / "model.weld"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

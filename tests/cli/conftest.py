import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch

from torchweld.cli import main


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and undoes what it changes there."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "300")
    threads = torch.get_num_threads()

    def run(*argv):
        capsys.readouterr()
        status = main([str(argument) for argument in argv])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def model_file(tmp_path):
    """Writes a file whose `build` function has the given body, and returns its MODEL argument."""

    def write(body, name="model.py"):
        path = tmp_path / name
        header = "import torch\nfrom torch import nn\n\ndef build():\n"
        path.write_text(header + textwrap.indent(textwrap.dedent(body), "    "))
        return f"{path}:build"

    return write

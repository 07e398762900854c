import pytest

from torchweld._runtime.program import Program


@pytest.fixture
def kernels(monkeypatch):
    """The kernels of each program that is built."""
    seen, build = [], Program.__init__

    def record(self, steps, *args, **kwargs):
        seen.extend(type(getattr(step, "kernel", None)) for step in steps)
        build(self, steps, *args, **kwargs)

    monkeypatch.setattr(Program, "__init__", record)
    return seen

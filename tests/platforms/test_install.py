"""The package as a user gets it: outside the checkout, beside its declared dependencies only, with no compiler."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.readme import example_under

CHECKOUT = Path(__file__).parents[2]

_BEFORE = """
import shutil, sys, torch
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "as", "ld"]))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(8, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 16, 1))
batches = [(torch.randn(2, 8, 12, 12),) for _ in range(4)]
args, kwargs = (torch.randn(2, 8, 12, 12),), {}
"""
_AFTER = """
assert torchweld.__file__.startswith(sys.prefix), torchweld.__file__
with torch.no_grad():
    expected = model(*args)
    assert (fast(*args) - expected).norm() < 0.05 * expected.norm()
    report = torchweld.explain(fast)
    assert report.steps and not report.fallbacks, report
    torch.testing.assert_close(torch.compile(model, backend="torchweld")(*args), expected)
"""


def _run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def _closure(requirements):
    """The installed distributions that these requirements bring."""
    found, seen, waiting = {}, set(), [(Requirement(text), "") for text in requirements]
    while waiting:
        requirement, asked_by = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": asked_by}):
            continue
        distribution = metadata.distribution(requirement.name)
        found[distribution.name] = distribution
        for extra in ("", *requirement.extras):
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                waiting += [(Requirement(text), extra) for text in distribution.requires or ()]
    return found.values()


def _environment(folder, requirements):
    """A new virtual environment that links to these packages here, so that nothing is downloaded."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in _closure(requirements):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_runs_after_an_install(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    requirements, offline = project["project"]["dependencies"], ["--no-index", "--no-build-isolation"]
    if source == "wheel":
        _run(sys.executable, "-m", "pip", "wheel", "--no-deps", *offline, "--wheel-dir", tmp_path, CHECKOUT)
        (package,) = tmp_path.glob("torchweld-*-py3-none-any.whl")
    elif (CHECKOUT / ".git").exists():
        package, requirements = f"git+{CHECKOUT.as_uri()}", requirements + project["build-system"]["requires"]
    else:
        pytest.skip("this is not a git checkout")
    programs = _environment(tmp_path / "venv", requirements)
    _run(sys.executable, "-m", "pip", "--python", programs / "python", "install", *offline, package)

    example = example_under("## Use")
    bare = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path)}}
    _run("python", "-c", _BEFORE + example + _AFTER, **bare)
    _run("torchweld", "--help", **bare)

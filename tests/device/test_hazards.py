import subprocess
import sys

import pytest

from tests.device import hazards


def run(*options):
    command = [sys.executable, "-X", "faulthandler", hazards.__file__, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def outcome():
    return run()


@pytest.mark.parametrize("name", [case.__name__ for case in hazards.CASES])
def test_case(outcome, name):
    assert name in outcome.stdout.split(), outcome.stderr


def test_the_process_ends_cleanly(outcome):
    assert outcome.returncode == 0, outcome.stderr


def test_a_backward_pass_before_the_import():
    outcome = run("--backward-first")
    assert (outcome.returncode, outcome.stdout.split()) == (0, ["backward"]), outcome.stderr

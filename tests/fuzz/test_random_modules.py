"""About a minute of random modules, and proof that the search would see a fault."""

import pytest

import torchweld
from tests.fuzz.case import Call, Case, Statement
from tests.fuzz.check import check
from tests.fuzz.generate import generate
from tests.fuzz.run import report
from torchweld._frontend import compiled

CALL = Call(((3, 4),), ("transposed",))
LINES = ("v1 = x0 * 2", "v2 = v1 * self.scale", "v3 = v2.tanh() + x0")
CASE = Case(tuple(Statement(line[:2], line) for line in LINES), ("v1", "v3"), (CALL,) * 3, True, "none", "optimize")


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_modules_agree_with_eager(first):
    compiled_cases = 0
    for seed in range(first, first + 10):
        case = generate(seed)
        failure, kernels_ran, _ = check(case)
        assert failure is None, report(seed, case, failure)
        compiled_cases += kernels_ran
    assert compiled_cases >= 5


def test_a_seed_gives_one_case():
    assert generate(7) == generate(7) != generate(8)


def test_a_wrong_answer_is_found_and_shrunk(monkeypatch):
    def with_another_scale(model, optimize=torchweld.optimize):
        model.scale += 0.01
        return optimize(model)

    assert check(CASE) == (None, True, "")
    monkeypatch.setattr(torchweld, "optimize", with_another_scale)
    failure = check(CASE).failure
    assert failure.kind == "result"
    program = report(0, CASE, failure)
    assert "v2 = x0 * self.scale\n        return [v2]" in program
    assert program.count("call(tensor((3, 4), 'dense'))") == 1


def test_a_mismatch_that_the_first_call_hides_is_a_failure(monkeypatch):
    monkeypatch.setattr(compiled, "difference", lambda *_: "another value")
    assert check(CASE).failure.kind == "warning"

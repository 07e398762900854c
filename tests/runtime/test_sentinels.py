"""The harness must notice a kernel that goes astray."""

import pytest

from tests.support.harness import check
from tests.support.tensors import values
from torchweld._backends.native import engine
from torchweld._ir import movement


def test_a_write_before_the_result_is_noticed(isa, monkeypatch):
    copy = engine.launch_copy
    monkeypatch.setattr(
        engine, "launch_copy", lambda m, source, target: copy(m, source, target._replace(strides=(-1,)))
    )
    with pytest.raises(AssertionError, match="wrote before a result"):
        check(movement.concat, [values(5), values(3)], 0, isa=isa)


def test_a_read_before_an_input_is_noticed(isa, monkeypatch):
    copy = engine.launch_copy
    monkeypatch.setattr(
        engine, "launch_copy", lambda m, source, target: copy(m, source._replace(strides=(-1,)), target)
    )
    with pytest.raises(AssertionError, match="nan"):
        check(movement.concat, [values(5), values(3)], 0, isa=isa)

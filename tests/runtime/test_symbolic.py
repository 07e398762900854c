import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchweld._runtime.memory import plan_arena
from torchweld._runtime.symbolic import Recording, resolved, sym_call, sym_max, sym_min
from torchweld._runtime.views import Buffer

FUNCTIONS = [
    lambda a, b: (a * 3 + b, 7 - a, a // 2, 100 // b, a % 4, -(-a // b), 1 * a + 0, a * 0, a | 16, 1 << a.bit_length()),
    lambda a, b: (a - b if a > b else b - a, min(a, b), sorted([a, b, 9]), bool(a % 3), a == b, a >= 5),
    lambda a, b: (sym_min(a, b, 5), sym_max(a, a, 2, 9), sym_call(math.gcd, a, b), math.ceil(a / b), abs(a - b)),
    lambda a, b: (len(range(a)), b + 1),
    lambda a, b: (float(a), f"{b}", divmod(a, b)),
]
sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))


def recorded(function, example):
    recording = Recording()
    result = function(*map(recording.input, example))
    return result, recording.compiled()


@pytest.mark.parametrize("function", FUNCTIONS)
@given(example=sizes)
def test_a_replay_is_right_or_declines(function, example):
    result, replay = recorded(function, example)
    assert replay(*example) is not None
    for other in ((a, b) for a in range(1, 13) for b in range(1, 13)):
        if (values := replay(*other)) is not None:
            assert resolved(result, values) == function(*other)


def test_arithmetic_and_calls_add_no_condition():
    assert all(recorded(FUNCTIONS[at], (4, 6))[1](11, 2) is not None for at in (0, 2))


@given(
    spans=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 3), st.integers(1, 300), st.integers(0, 2)), min_size=1),
    example=st.integers(1, 40),
    other=st.integers(1, 400),
)
def test_live_buffers_never_overlap_at_any_size(spans, example, other):
    def placed(n):
        lifetimes = {Buffer(factor * n**power): (first, first + extra) for first, extra, factor, power in spans}
        offsets, total = plan_arena(lifetimes)
        return [(offsets[each], offsets[each] + each.nbytes, *life) for each, life in lifetimes.items()], total

    result, replay = recorded(placed, [example])
    places, total = resolved(result, replay(other))
    for at, (start, end, first, last) in enumerate(places):
        assert 0 <= start < end <= total
        assert all(end <= a or b <= start or last < c or d < first for a, b, c, d in places[:at])

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchweld._runtime import pages
from torchweld._runtime.pages import PAGE, Watched

COUNT = 1400
RANGES = [range(0, 1), range(1, 5), range(6, 700), range(1300, 1399), range(1399, 1400)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pages") / "file"
    path.write_bytes(bytes(COUNT * PAGE))
    with open(path, "rb") as opened:
        yield opened


@pytest.mark.parametrize("is_protected", [True, False])
@given(written=st.sets(st.sampled_from([0, 1, 4, 5, 6, 699, 700, 1299, 1300, 1398, 1399])), is_scattered=st.booleans())
def test_the_written_ranges_are_found_and_no_others(file, is_protected, written, is_scattered):
    if not pages.shows_writes():
        pytest.skip("this system has no pagemap")
    memory = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8).reshape(COUNT, PAGE)
    first = memory.ctypes.data // PAGE
    watched = [Watched(range(first + each.start, first + each.stop), is_protected) for each in RANGES]
    if is_protected and not all(pages.protect(each.pages) for each in watched):
        pytest.skip("this system has no asynchronous write protection")
    assert not memory[::3].any()
    written |= set(range(10, 690, 2)) if is_scattered else set()
    memory[sorted(written), 9] = 1
    assert list(map(pages.is_written, watched)) == [bool(written & set(each)) for each in RANGES]
    assert any(map(pages.is_written, pages.merged(watched))) == any(map(pages.is_written, watched))

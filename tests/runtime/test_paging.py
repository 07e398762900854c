import mmap
import os
import sys
import threading
import time

import numpy as np
import pytest
import torch

from torchweld._codegen.isa import ISAS
from torchweld._codegen.jit import assembly_of
from torchweld._kernels.tile import Tile
from torchweld._runtime import pages, paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux pages out on request")


@pytest.fixture
def weight(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "_LARGE_CHECKPOINT", 1 << 20)
    monkeypatch.setattr(paging, "_MOST_RESIDENT", -1 << 30)
    with (tmp_path / "weights").open("w+b") as file:
        file.write(torch.ones(1 << 19).numpy().data)
        file.flush()
        os.fsync(file.fileno())
        return torch.nn.Parameter(
            torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.float32)
        )


def test_only_a_file_is_paged_out_and_no_write_is_lost(weight, monkeypatch):
    asked, threads = [], threading.enumerate()
    monkeypatch.setattr(paging, "_FAST_DISK", 0)
    monkeypatch.setattr(paging, "page_out", lambda each: asked.append(each) or pages.page_out(each))
    weight.data[5] = 3
    with paging.paging_out([weight, torch.nn.Parameter(torch.ones(1 << 19))]):
        while len(asked) < 3:
            time.sleep(0.01)
        assert threading.enumerate() == threads
    assert set(asked) == {pages.covering(weight.data_ptr(), weight.data_ptr() + weight.nbytes)}
    assert weight.sum() == len(weight) + 2


def test_a_slow_disk_is_left_alone(weight, monkeypatch):
    started = []
    monkeypatch.setattr(paging, "_FAST_DISK", float("inf"))
    monkeypatch.setattr(paging._thread, "start_new_thread", lambda *args: started.append(args))
    with paging.paging_out([weight]):
        assert started == []


@pytest.mark.skipif(not pages.shows_writes(), reason="the system does not show which pages are in memory")
def test_the_compiler_works_after_its_code_has_left_memory():
    (code,) = pages.Mappings().code_of("libllvmlite.so")

    def present():
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(code.start // pages.PAGE * 8)
            return (np.frombuffer(pagemap.read((code.stop - code.start) // pages.PAGE * 8), np.int64) < 0).sum()

    before = assembly_of(Tile(2, 1), ISAS["avx2"])
    used = present()
    paging.release_leftovers()
    assert present() < used / 10
    assert assembly_of(Tile(2, 1), ISAS["avx2"]) == before

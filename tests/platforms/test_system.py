"""What rests on the operating system. `make test-windows` runs this file under Wine too."""

import ctypes
import gc
import os
import threading
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import torchweld
from tests.support.harness import thread_count
from tests.support.last_call import native_runs
from tests.support.modules import Function, compare
from tests.support.precision import conv_net, error, images, mlp, precisions_of
from tests.support.readme import example_under
from torchweld import _system
from torchweld._codegen import cache, jit
from torchweld._codegen.control import loop
from torchweld._codegen.isa import select_isa
from torchweld._codegen.memory import stack_array
from torchweld._runtime.launch import Launch
from torchweld._runtime.program import Program
from torchweld._runtime.views import View
from torchweld._serialize import packed
from torchweld._system import usable_cores  # before the suite replaces it


@torch.no_grad()
def test_the_readmes_example(capsys):
    model, (x, *batches) = conv_net(), images(5)
    names = {"model": model, "batches": batches, "args": (x,), "kwargs": {}}
    exec(example_under("## Use"), names)
    assert error(names["output"], model(x)) < 0.04 and native_runs(names["fast"])
    assert set(precisions_of(names["fast"])) == {"int8"} and "none fell back" in capsys.readouterr().out


@dataclass(frozen=True)
class _DeepFrame:
    """Its first write lies many pages below the stack's end, and its last argument is passed in memory."""

    signature = (*[int] * 7, torch.int64)

    def emit(self, count, *rest):
        array = stack_array(torch.int64, 1 << 15)
        with loop(0, count) as at:
            array[at] = at * rest[-2]
        rest[-1][0] = array[rest[0]] + sum(rest[1:-2])


def test_arguments_and_a_deep_frame_on_a_new_thread():
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7, ctypes.c_void_p)(
        jit.address_of(_DeepFrame(), select_isa())
    )
    result = ctypes.c_int64()
    thread = threading.Thread(target=function, args=(1 << 15, 30_000, 1, 2, 3, 4, 7, ctypes.byref(result)))
    thread.start()
    thread.join()
    assert result.value == 30_000 * 7 + 10


@dataclass(frozen=True)
class _NotesScratch:
    def emit(self, args, task, scratch):
        with loop(0, 3_000_000) as count:
            (args[0] + task).fetch_add(count * 0)
        args[0][task] = scratch.address


def test_tasks_are_shared_among_threads_and_timed():
    places = torch.zeros(32, dtype=torch.int64)
    program = Program([Launch(_NotesScratch(), (View.of_constant(places),), 32, 64)], [], [], [], select_isa(), 2)
    with thread_count(2):
        program.run([])
    assert len(places.unique()) == 2 and places.all() and program.seconds()[0] > 0


def test_functions_from_the_c_library():
    def formulas(x, y):
        of_one = [getattr(x, name)() for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh")]
        return *of_one, x.erfc(), y.acosh(), x.atan2(y), y**x, x.hypot(y), y.fmod(x), (x * 1e7).sin()

    compare(Function(formulas), torch.linspace(0.1, 0.9, 19), torch.linspace(1.5, 3, 19))


@torch.no_grad()
def test_a_file_is_replaced_and_deleted_while_it_is_loaded(tmp_path):
    path, x, models, loaded = tmp_path / "modèle.weld", torch.randn(5, 16), [mlp(), mlp(), mlp()], []
    for model in models:
        (fast := torchweld.optimize(model))(x)
        torchweld.save(fast, path)
        loaded.append(torchweld.load(path))
    path.unlink()
    for model, each in zip(models, loaded):
        assert error(each(x), model(x)) < 1e-5 and native_runs(each)
    del loaded, each
    gc.collect()  # Windows may list a deleted file for as long as it is open
    assert os.listdir(tmp_path) == []


@torch.no_grad()
def test_kernels_and_packed_weights_are_cached_and_mapped(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHWELD_CACHE", str(tmp_path / "cache"))
    model, x = nn.Sequential(nn.Linear(16, 24), nn.Hardtanh(-0.4321, 0.1234)).eval(), torch.randn(5, 16)
    (fast := torchweld.optimize(model))(x)
    torchweld.save(fast, tmp_path / "model.weld")
    first = torchweld.load(tmp_path / "model.weld")(x)
    assert list(cache.folder().glob("*.o")) and list(packed.folder().rglob("*.packed"))
    monkeypatch.setattr(packed.PackedWeights, "add", None)
    assert torch.equal(torchweld.load(tmp_path / "model.weld")(x), first) and error(first, model(x)) < 1e-5


@pytest.mark.parametrize("is_mapped", [False, True])
@torch.no_grad()
def test_a_write_that_torch_does_not_count_is_seen(is_mapped, tmp_path):
    model, x = nn.Linear(256, 256).eval(), torch.randn(3, 256)
    if is_mapped:
        model.weight.numpy().tofile(tmp_path / "weight")
        model.weight = nn.Parameter(torch.from_file(str(tmp_path / "weight"), False, 256 * 256).view(256, 256))
    fast = torchweld.optimize(model)
    for _ in range(3):
        assert error(fast(x), model(x)) < 1e-5 and native_runs(fast)
        model.weight.data[100, 7] += 50


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.skipif(_system.IS_WINDOWS, reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "400000 100000\n"}, [4]),
        ("0::/outside\n", {"cpu.max": "50000 100000\n"}, [1]),
        ("3:cpuset:/\n2:cpu,cpuacct:/a\n", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, [3]),
        ("1:cpu:/\n0::/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_the_quota_of_either_version_of_cgroups(membership, files, wanted, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        _write(tmp_path / name, text)
    assert list(_system.quotas(tmp_path / "membership", tmp_path)) == wanted


@pytest.mark.parametrize("limit", ["quota", *["affinity"] * hasattr(os, "sched_setaffinity")])
@torch.no_grad()
def test_no_more_threads_run_than_there_are_cores(limit, monkeypatch, request):
    monkeypatch.setattr(_system, "usable_cores", usable_cores)
    if limit == "quota":
        monkeypatch.setattr(_system, "_quota", lambda: 1)
    else:
        cores = os.sched_getaffinity(0)
        request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
        os.sched_setaffinity(0, {min(cores)})
    used, run = [], Program._run_launches
    monkeypatch.setattr(Program, "_run_launches", lambda *args: used.append(args[1].threads) or run(*args))
    fast = torchweld.optimize(model := mlp(512))
    with thread_count(16):
        for x in (torch.randn(rows, 16) for rows in (200, 300, 400)):
            assert error(fast(x), model(x)) < 1e-5
        with _system.within_cores():
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 16
    assert set(used) == {1}

"""Workers compile beside the process, and nothing depends on them."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from tests.support.harness import thread_count
from torchweld._codegen import compile_queue, jit, object_code
from torchweld._codegen.compile_queue import CompileQueue
from torchweld._codegen.isa import select_isa

TARGET = jit._target(select_isa(), portable=False)
TEXTS = [f"define i64 @times{n}(i64 %x) {{\n%y = mul i64 %x, {n}\nret i64 %y\n}}" for n in range(3, 15)]


@pytest.fixture
def workers(monkeypatch):
    """Those that were started. One is, for any job."""
    started, start = [], compile_queue._start_worker
    monkeypatch.delenv("TORCHWELD_WORKERS", raising=False)
    monkeypatch.setattr(compile_queue, "_WORTH_A_WORKER", 10)
    monkeypatch.setattr(compile_queue, "_start_worker", lambda: started.append(start()) or started[-1])
    with thread_count(2):
        yield started


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def submitted(queue):
    return [queue.submit(text, TARGET) for text in TEXTS]


def assert_right(queue, jobs):
    assert [queue.result(job) for job in jobs] == [object_code.object_code(text, TARGET) for text in TEXTS]


def use_worker(monkeypatch, started, program):
    def start():
        greeting = f"import pickle, sys; sys.stdout.buffer.write(pickle.dumps({jit.llvm.llvm_version_info}))"
        command = [sys.executable, "-S", "-u", "-c", f"{greeting}; {program}"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return started[-1]

    monkeypatch.setattr(compile_queue, "_start_worker", start)


def test_a_worker_gives_the_same_code_and_ends(workers, tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    queue, threads = CompileQueue(), threading.active_count()
    jobs = submitted(queue)
    assert queue.workers == 1 and threading.active_count() == threads
    wait_until(lambda: not queue.workers)
    assert all(job.code for job in jobs) and [worker.returncode is not None for worker in workers] == [True]
    assert_right(queue, jobs)


@pytest.mark.parametrize("program", ["pass", "sys.stdin.buffer.read(1)", "sys.stdin.buffer.read(1); print('noise')"])
def test_a_worker_that_fails_is_not_started_again(workers, monkeypatch, program):
    use_worker(monkeypatch, workers, program)
    queue = CompileQueue()
    jobs = submitted(queue)
    wait_until(lambda: not queue.workers)
    assert_right(queue, jobs)
    assert_right(queue, submitted(queue))
    assert len(workers) == 1


SIGNALS = """
import os, signal, sys, time, torch
from tests.codegen.test_compile_queue import CompileQueue, assert_right, compile_queue, submitted, wait_until

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGINT, lambda *_: None)
torch.set_num_threads(2)
compile_queue._WORTH_A_WORKER, start = 10, compile_queue._start_worker

def interrupted():
    worker = start()
    worker.stdout.peek(1)
    os.killpg(os.getpid(), signal.SIGINT)
    return worker

def killed():
    worker = start()
    worker.stdout.peek(1)
    worker.kill()
    worker.wait()
    return worker

for compile_queue._start_worker in (interrupted, killed):
    queue = CompileQueue()
    jobs = submitted(queue)
    wait_until(lambda: not queue.workers)
    print(all(job.code for job in jobs))
    assert_right(queue, jobs)
"""


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs POSIX signals")
def test_ctrl_c_spares_a_worker_and_its_broken_pipe_spares_the_process(monkeypatch):
    monkeypatch.delenv("TORCHWELD_WORKERS", raising=False)
    command, root = [sys.executable, "-c", SIGNALS], Path(__file__).parents[2]
    ran = subprocess.run(command, cwd=root, process_group=0, capture_output=True, text=True, timeout=300, check=False)
    assert (ran.returncode, ran.stdout.split()) == (0, ["True", "False"]), ran.stderr


def test_a_worker_that_hangs_holds_nothing_up(workers, monkeypatch):
    use_worker(monkeypatch, workers, "sys.stdin.buffer.read()")
    monkeypatch.setattr(compile_queue, "_PATIENCE", 0.01)
    queue = CompileQueue()
    jobs = submitted(queue)
    wait_until(lambda: queue._with_workers)
    try:
        assert_right(queue, jobs)
    finally:
        workers[0].kill()
    wait_until(lambda: not queue.workers)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_compiles_what_its_parents_worker_holds(workers, monkeypatch):
    use_worker(monkeypatch, workers, "sys.stdin.buffer.read()")
    monkeypatch.setattr(compile_queue, "_PATIENCE", 600)
    monkeypatch.setattr(jit._queue, "_has_failed", False)
    wait_until(lambda: not jit._queue.workers)
    jobs = submitted(jit._queue)
    wait_until(lambda: jit._queue._with_workers)
    child = multiprocessing.get_context("fork").Process(target=assert_right, args=(jit._queue, jobs))
    try:
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        child.kill()
        workers[0].kill()
        wait_until(lambda: not jit._queue.workers)
    assert_right(jit._queue, jobs)


@pytest.mark.parametrize(
    "setting",
    [
        lambda patch: patch.setenv("TORCHWELD_WORKERS", "0"),
        lambda patch: patch.setattr(sys, "frozen", True, raising=False),
        lambda patch: patch.setattr(sys, "executable", os.path.join("bin", "uwsgi")),
        lambda patch: patch.setattr(sys, "executable", None),
        lambda patch: torch.set_num_threads(1),
    ],
    ids=["turned off", "frozen", "embedded", "no executable", "one thread"],
)
def test_where_no_worker_starts(workers, monkeypatch, setting):
    setting(monkeypatch)
    queue = CompileQueue()
    jobs = submitted(queue)
    assert not queue.workers and not workers
    assert_right(queue, jobs)
